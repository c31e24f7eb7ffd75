// Running statistics, for scaling numbers and filling in missing ones.

#ifndef GRADMESH_WORKER_DATA_FEATURES_STATISTICS_H_
#define GRADMESH_WORKER_DATA_FEATURES_STATISTICS_H_

#include <algorithm>
#include <cmath>

namespace gradmesh::data {

// Uses Welford's algorithm, which avoids the loss of digits that a plain sum of squares has.
struct Statistics {
  void Add(double value) {
    const double change = value - mean;
    mean += change / ++count;
    squares += change * (value - mean);
    smallest = std::min(smallest, value);
    largest = std::max(largest, value);
  }

  void Merge(const Statistics& other) {
    if (other.count == 0) return;
    const double change = other.mean - mean;
    const double share = other.count / (count + other.count);
    squares += other.squares + change * change * count * share;
    mean += change * share;
    count += other.count;
    smallest = std::min(smallest, other.smallest);
    largest = std::max(largest, other.largest);
  }

  double deviation() const { return count == 0 ? 0 : std::sqrt(squares / count); }

  double count = 0;
  double mean = 0;
  double squares = 0;  // The sum of squared distances from the mean.
  double smallest = INFINITY;
  double largest = -INFINITY;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_STATISTICS_H_

// Tracks the cells of a feature that later checks may have to point at.

#ifndef GRADMESH_WORKER_DATA_FEATURES_EXTREMES_H_
#define GRADMESH_WORKER_DATA_FEATURES_EXTREMES_H_

#include <cmath>
#include <cstdint>
#include <string>

#include "gradmesh/v1/data.pb.h"

namespace gradmesh::data {

// Finds the smallest and the largest value, the first fraction, and the first value that is not -1
// or +1. From these the coordinator validates ids and labels without seeing the data.
class Extremes {
 public:
  // `where` is any non-negative number by which the caller can identify the cell.
  void Add(double value, int64_t where) {
    if (value < smallest_.value) smallest_ = {value, where};
    if (value > largest_.value) largest_ = {value, where};
    if (fraction_.where == kNone && std::abs(value) < 0x1p53 &&
        value != static_cast<double>(static_cast<int64_t>(value))) {
      fraction_ = {value, where};
    }
    if (not_a_sign_.where == kNone && std::abs(value) != 1) not_a_sign_ = {value, where};
  }

  // Writes the extremes that have changed since the last call into the summary. `place` turns the
  // `where` of each into its place in the file.
  template <typename Place>
  void WriteTo(v1::FeatureSummary& summary, Place place) {
    const auto write = [&](Seen& seen, v1::Cell* (v1::FeatureSummary::*cell)()) {
      if (seen.where < 0) return;
      (summary.*cell)()->set_value(seen.value);
      (summary.*cell)()->set_place(place(seen.where));
      seen.where = kWritten;
    };
    write(smallest_, &v1::FeatureSummary::mutable_smallest);
    write(largest_, &v1::FeatureSummary::mutable_largest);
    write(fraction_, &v1::FeatureSummary::mutable_fraction);
    write(not_a_sign_, &v1::FeatureSummary::mutable_not_a_sign);
  }

  // Adds and records a value that comes from no single cell, such as a pad value.
  void AddAt(double value, const std::string& place, v1::FeatureSummary& summary) {
    Add(value, 0);
    WriteTo(summary, [&](int64_t) { return place; });
  }

 private:
  static constexpr int64_t kNone = -1;
  static constexpr int64_t kWritten = -2;

  struct Seen {
    double value = 0;
    int64_t where = kNone;
  };

  Seen smallest_ = {INFINITY};
  Seen largest_ = {-INFINITY};
  Seen fraction_;
  Seen not_a_sign_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_EXTREMES_H_

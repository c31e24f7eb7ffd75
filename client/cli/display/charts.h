#ifndef GRADMESH_CLIENT_CLI_DISPLAY_CHARTS_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_CHARTS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "gradmesh/v1/coordinator.pb.h"

// Pictures of a job, as text.
namespace gradmesh::cli {

// Keeps the losses of any number of steps in a bounded number of means.
class LossCurve {
 public:
  void Add(int64_t step, double loss);
  // With its axes; empty if there is no loss yet.
  std::string Draw(int columns, int rows) const;

 private:
  struct Bin {
    double sum = 0;
    int64_t count = 0;
  };

  std::vector<Bin> bins_;
  int64_t steps_in_bin_ = 1;
  int64_t last_step_ = 0;
};

// A bar for each rank, or for the `most` that work longest, of where a step's time goes.
std::string DrawTimeSplit(const v1::Progress& progress, int columns, int most);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_CHARTS_H_

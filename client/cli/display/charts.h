#ifndef GRADMESH_CLIENT_CLI_DISPLAY_CHARTS_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_CHARTS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "gradmesh/v1/coordinator.pb.h"

// The text charts of `gradmesh watch`. Sizes are in terminal columns and rows.
namespace gradmesh::cli {

// A plot of loss against step. Neighbouring steps are averaged into bins, so its memory is bounded
// however long the job runs.
class LossCurve {
 public:
  // Adds the loss of a step, counted from 1. A loss that is not finite is left out.
  void Add(int64_t step, double loss);
  // Returns the plot with its axes, or an empty string if there is no loss yet.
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

// Returns a table with a bar for each rank that shows where a step's time goes. Of more than `most`
// ranks it shows the slowest, not counting their time in communication.
std::string DrawTimeSplit(const v1::Progress& progress, int columns, int most);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_CHARTS_H_

#ifndef GRADMESH_WORKER_DATA_FEATURES_MISSING_VALUES_H_
#define GRADMESH_WORKER_DATA_FEATURES_MISSING_VALUES_H_

#include <string>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

// Empties the cells, and the items of lists, that a job's `missing_values` name. A number there
// names itself however it is written.
class MissingValues {
 public:
  explicit MissingValues(const v1::DataSpec& spec);

  void Clear(RowBlock& block) const;
  Cell Cleared(const Cell& cell, RowBlock& block) const;

 private:
  bool IsNamed(const Cell& cell, const NumberMarks& marks) const;

  std::vector<std::string> texts_;
  std::vector<double> numbers_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_MISSING_VALUES_H_

// Implements `data.missing_values`.

#ifndef GRADMESH_WORKER_DATA_FEATURES_MISSING_VALUES_H_
#define GRADMESH_WORKER_DATA_FEATURES_MISSING_VALUES_H_

#include <string>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

// Empties the cells, and the items of lists, that the job lists as missing values. A listed number
// matches however it is written, so -999 also matches "-999.0".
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

#ifndef GRADMESH_TESTS_UNIT_SUPPORT_H_
#define GRADMESH_TESTS_UNIT_SUPPORT_H_

#include <string>

#include "absl/log/check.h"
#include "common/job/job_file.h"
#include "common/job/resolve.h"
#include "gmock/gmock.h"
#include "gradmesh/v1/task.pb.h"
#include "tests/unit/status_matchers.h"

namespace gradmesh {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

inline constexpr char kSmallJob[] = R"(name: small
data:
  train: rows.csv
  features:
    user: {id: {}}
    y: {number: {}}
model:
  layers:
    - {name: table, inputs: [user], embedding: {input_dim: 10, output_dim: 4}}
    - {name: out, dense: {units: 1}}
losses:
  - {label: y, loss: mse}
optimizer: adam
train: {batch_size: 10, epochs: 2}
)";

using Settings = std::vector<std::pair<std::string, std::string>>;

inline v1::JobSpec SmallJob(const Settings& settings = {}) {
  JobFile file = JobFile::Parse(kSmallJob, "/jobs/job.yaml").value();
  for (const auto& [path, value] : settings) CHECK_OK(file.Set(path, value, "test"));
  return ResolveJob(file.spec()).value();
}

// What preparing the small job's data would give.
inline v1::Prepared SmallData() {
  v1::Prepared prepared;
  prepared.mutable_data()->set_train_rows(25);
  auto& features = *prepared.mutable_data()->mutable_features();
  features["user"].set_form(v1::FeatureSummary::IDS);
  features["user"].mutable_largest()->set_value(9);
  features["y"].set_form(v1::FeatureSummary::NUMBERS);
  features["y"].add_shape(1);
  return prepared;
}

}  // namespace gradmesh

#endif  // GRADMESH_TESTS_UNIT_SUPPORT_H_

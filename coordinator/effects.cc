#include "coordinator/effects.h"

#include "common/base/version.h"

namespace gradmesh::coordinator {

v1::JobRecord JobSnapshot::WithProgram() const {
  v1::JobRecord whole = record;
  if (program != nullptr) *whole.mutable_train()->mutable_program() = *program;
  return whole;
}

v1::CheckpointManifest Effects::Commit::Manifest() const {
  v1::CheckpointManifest manifest;
  manifest.set_version(kCheckpointVersion);
  *manifest.mutable_state() = shards[0]->state();
  *manifest.mutable_job() = task->spec();
  *manifest.mutable_data() = task->train().data();
  manifest.set_program_fingerprint(program_fingerprint);
  *manifest.mutable_plan() = task->train().plan();
  for (const auto& shard : shards) manifest.mutable_files()->MergeFrom(shard->files());
  return manifest;
}

void Effects::StopPlanning(int64_t job) {
  std::erase_if(compiles, [&](const Compile& compile) { return compile.attempt.job() == job; });
  std::erase_if(plans, [&](const Plan& plan) { return plan.job == job; });
  planning_stops.push_back(job);
}

}  // namespace gradmesh::coordinator

#include "coordinator/jobs/compile_job.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/compiler/frontend/build.h"
#include "common/compiler/frontend/weight_checks.h"
#include "common/compiler/optimizer/settings.h"
#include "common/job/batch_schedule.h"
#include "coordinator/scheduling/allocation.h"

namespace gradmesh::coordinator {
namespace {

// Refuses settings that would be accepted and then have no effect.
absl::Status CheckStart(const v1::JobSpec& spec, const v1::Prepared& prepared,
                        const v1::Program& program) {
  GM_RETURN_IF_ERROR(CheckDecayExclusions(spec.optimizer(), program));
  TensorShapes offered;
  for (const v1::Variable& weight : prepared.weights()) {
    offered[weight.name()] = {weight.shape().begin(), weight.shape().end()};
  }
  return AtField("model.weights", Annotate(absl::StrJoin(spec.model().weights(), ", "),
                                           CheckBodyIsLoaded(program, offered)));
}

// Returns the hardware that the job's ranks would have if they all shared this worker.
Hardware HardwareOnOneWorker(const v1::ResourceSpec& resources, const v1::WorkerInfo& worker) {
  const bool on_gpu = !worker.gpus().empty() && resources.device() != "cpu";
  Hardware hardware = HardwareOf(
      std::vector<RankPlacement>(resources.ranks(), {&worker, on_gpu ? &worker.gpus(0) : nullptr}));
  hardware.threads_per_rank =
      std::max(1, worker.slots() * worker.threads_per_slot() / resources.ranks());
  return hardware;
}

}  // namespace

absl::StatusOr<CompiledJob> CompileJob(const v1::JobRecord& record, const v1::Prepared& prepared,
                                       const std::stop_token& stop) {
  const v1::JobSpec& spec = record.job().spec();
  GM_ASSIGN_OR_RETURN(BuiltProgram built, BuildProgram(spec, prepared));
  // A job that resumes cannot change how it began.
  if (record.furthest_step() == 0 && !record.job().has_plan()) {
    GM_RETURN_IF_ERROR(CheckStart(spec, prepared, built.program));
  }
  GM_ASSIGN_OR_RETURN(CostedPlan costed, MakePlan(spec, prepared.data(), built.program, {}, stop));
  CompiledJob compiled = {
      .program = std::make_shared<const v1::Program>(std::move(built.program)),
      .layers = std::move(built.layers),
      .warnings = {prepared.data().warnings().begin(), prepared.data().warnings().end()},
      .total_steps = BatchSchedule(spec, prepared.data()).last_step()};
  compiled.warnings.insert(compiled.warnings.end(), built.warnings.begin(), built.warnings.end());
  if (!record.job().check_only()) return compiled;

  // A check may be for a larger cluster, so a job that does not fit this host only gets a warning.
  const Hardware here = HardwareOnOneWorker(spec.resources(), record.attempt().workers(0));
  if (!spec.resources().has_threads()) costed.plan.set_threads(here.threads_per_rank);
  if (!Adapt(spec, here, costed)) {
    const absl::StatusOr<CostedPlan> fitted =
        MakePlan(spec, prepared.data(), *compiled.program, here, stop);
    if (absl::IsCancelled(fitted.status())) return fitted.status();
    if (!fitted.ok()) {
      compiled.warnings.push_back(absl::StrCat("on this one host, ", fitted.status().message()));
    }
    costed = fitted.value_or(costed);
  }
  compiled.checked = std::move(costed);
  return compiled;
}

}  // namespace gradmesh::coordinator

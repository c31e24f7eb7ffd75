#ifndef GRADMESH_WORKER_RANK_TRAIN_PROFILER_H_
#define GRADMESH_WORKER_RANK_TRAIN_PROFILER_H_

#include <cstdint>
#include <optional>

#include "common/base/trace.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/lease/rank_reporter.h"
#include "worker/rank/rank_context.h"

namespace gradmesh::rank {

// Traces the steps that a job's `profile` asks for, into one file for all ranks. All ranks must
// make the same calls together.
class Profiler {
 public:
  // The attempt takes the steps after `steps.begin`, up to `steps.end`.
  Profiler(FileSystem& files, const v1::Task& task, const RankContext& context,
           RankReporter& reporter, Range steps);
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  absl::Status BeforeStep(int64_t step);
  // Writes the trace, unless there is none or it has been written. A failed write is only a
  // warning.
  absl::Status Finish();

 private:
  std::vector<Trace::Event> Stop();

  FileSystem& files_;
  const v1::Task& task_;
  const RankContext& context_;
  RankReporter& reporter_;
  Range traced_;
  Trace::Clock::time_point start_;
  // This is the handle of LibTorch's RecordFunction callback, and is set only while tracing.
  std::optional<uint64_t> callback_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_PROFILER_H_

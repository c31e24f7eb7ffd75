#ifndef GRADMESH_COORDINATOR_EFFECTS_H_
#define GRADMESH_COORDINATOR_EFFECTS_H_

#include <compare>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

// A copy of a job that another thread may read. The Program can be large, so it is kept out of the
// record and shared. It is null until the job has been compiled.
struct JobSnapshot {
  // Returns the record as the database stores it. This copies the Program, so hold no lock.
  v1::JobRecord WithProgram() const;

  v1::JobRecord record;
  std::shared_ptr<const v1::Program> program;
};

// Everything that a job's plan depends on, other than the job itself. See Hardware in planner.h.
struct PlanTarget {
  auto operator<=>(const PlanTarget&) const = default;

  int ranks = 0;
  int threads_per_rank = 0;
  int64_t host_bytes = 0;
  int64_t gpu_bytes = 0;
};

// The slow work that the StateMachine asks its owner to do. The owner runs it in the background,
// and passes each result to the StateMachine method that is named here, at any later time and in
// any order.
//
// The work on one job's folder must run in order: batch after batch, and within a batch in the
// order of these members. Nothing else needs an order, because the StateMachine does not ask for
// work until whatever must precede it has been answered.
struct Effects {
  // A line for the coordinator's log, and for the job's job.log.
  struct Event {
    int64_t job;  // 0 for an event of the cluster.
    std::string text;
  };

  // Appends the report's new records to metrics.jsonl. The result goes to Appended.
  struct Append {
    std::string worker_id;
    std::shared_ptr<const v1::AttemptReport> report;
  };

  // Syncs the job's metrics, and then publishes a staged checkpoint. The result goes to Committed.
  struct Commit {
    // This copies every shard's list of tensors, so hold no lock.
    v1::CheckpointManifest Manifest() const;

    v1::AttemptId attempt;
    int64_t step = 0;
    std::shared_ptr<const v1::Task> task;
    uint64_t program_fingerprint = 0;
    std::vector<std::shared_ptr<const v1::SavedShard>> shards;  // By rank.
  };

  // Removes an attempt's staged checkpoints up to a step.
  struct Discard {
    v1::AttemptId attempt;
    int64_t step;
  };

  // Removes a committed checkpoint that is no longer among those to keep.
  struct Removal {
    int64_t job;
    std::string directory;
  };

  // Runs CompileJob on prepared data. The result goes to Compiled.
  struct Compile {
    v1::AttemptId attempt;
    std::shared_ptr<const v1::Prepared> prepared;
  };

  // Runs PlanJob. The result goes to Planned.
  struct Plan {
    int64_t job;
    int64_t serial;  // Tells this request apart from the job's earlier, cancelled ones.
    PlanTarget target;
  };

  // Withdraws the job's compiles and plans, whether they are in this batch or already running.
  void StopPlanning(int64_t job);

  // The jobs to write to the database, in one transaction. The result goes to Saved.
  std::set<int64_t> saves;

  // The work on jobs' folders.
  std::vector<Event> events;
  std::vector<Append> appends;
  std::vector<Commit> commits;
  std::vector<Discard> discards;
  std::vector<Removal> removals;
  // The attempts whose model must be moved into the job's folder. The result goes to Published.
  // After an outage the owner tries again, and passes on each result.
  std::vector<v1::AttemptId> publications;
  // The jobs whose folder must go back to its newest intact checkpoint. The result goes to Rewound.
  std::vector<JobSnapshot> rewinds;
  // The jobs that have ended without success, as they were just before. Their workers may have left
  // a checkpoint to commit.
  std::vector<v1::JobRecord> last_commits;
  // The ended jobs that need their status.json and a cleanup. The owner then calls Finalized.
  std::vector<int64_t> finalizations;

  // The jobs whose earlier compile or plan should stop. It then needs no answer.
  std::vector<int64_t> planning_stops;
  std::vector<Compile> compiles;
  std::vector<Plan> plans;

  // Large objects that are no longer needed. The owner frees them once it has released its lock.
  std::vector<std::shared_ptr<const void>> garbage;
};

// What a rewind found in the job's folder.
struct RewindResult {
  // The prepared data has gone from the cache. If this is set, no other field is.
  bool lacks_data = false;
  // The files that the job will produce, which depend on the size of its model.
  std::vector<std::string> model_files;
  // The intact checkpoints in the job's own folder, and the damaged ones that were skipped.
  std::vector<v1::Checkpoint> checkpoints;
  std::vector<v1::Checkpoint> damaged;
  // The checkpoint to resume from; empty if training starts at step 0.
  std::string directory;
  v1::Position position;
  // The number of lines that metrics.jsonl has kept.
  int64_t records = 0;
  // The digest of the weights from which the checkpoint's run began; empty if it is unknown.
  std::string weights_digest;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_EFFECTS_H_

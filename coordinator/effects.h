#ifndef GRADMESH_COORDINATOR_EFFECTS_H_
#define GRADMESH_COORDINATOR_EFFECTS_H_

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

// What the state machine's owner must do, in the order of these members.
struct Effects {
  struct Event {
    int64_t job;  // 0 for one of the cluster.
    std::string text;
  };

  // Make the job's metrics durable, and then this checkpoint.
  struct Commit {
    v1::AttemptId attempt;
    v1::CheckpointManifest manifest;
  };

  // The drafts of an attempt, up to a step.
  struct Discard {
    v1::AttemptId attempt;
    int64_t step;
  };

  bool empty() const {
    return events.empty() && changed_jobs.empty() && commits.empty() && discards.empty() &&
           removals.empty() && publications.empty() && rewinds.empty();
  }

  std::vector<Event> events;
  // Must be stored before any worker sees new orders, and before a rewind.
  std::set<int64_t> changed_jobs;
  std::vector<Commit> commits;
  std::vector<Discard> discards;
  // The folders of checkpoints that are no longer wanted.
  std::vector<std::string> removals;
  // Attempts whose model must be moved into the job's folder.
  std::vector<v1::AttemptId> publications;
  // Jobs whose folder must be taken back to its newest whole checkpoint.
  std::vector<int64_t> rewinds;
};

// What a rewind has found.
struct Rewinding {
  // The prepared data has gone from the cache, and nothing else was looked at.
  bool lacks_data = false;
  // Those in the job's own folder, and those that were passed over.
  std::vector<v1::Checkpoint> checkpoints;
  std::vector<v1::Checkpoint> damaged;
  // Where to go on from; empty for the start.
  std::string directory;
  v1::Position position;
  int64_t records = 0;
  // The digest of the weights from which the checkpoint's run began; empty if it is unknown.
  std::string weights_digest;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_EFFECTS_H_

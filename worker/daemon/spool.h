#ifndef GRADMESH_WORKER_DAEMON_SPOOL_H_
#define GRADMESH_WORKER_DAEMON_SPOOL_H_

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::worker {

// The records and the checkpoint shards of an attempt that the coordinator has not yet taken.
class Spool {
 public:
  explicit Spool(const v1::Task& task)
      : directory_(task.directory()), first_record_(task.train().first_record()) {}

  void Add(const v1::RankMessage& message);
  // Returns whether the report has all that there is.
  bool Fill(v1::AttemptReport& report) const;
  // Returns whether there is more to send at once.
  bool Acknowledge(const v1::ReportReceipt::Entry& receipt);

  // For when the coordinator is away: forgets all but each rank's two newest shards and its best,
  // and returns the files of the others.
  std::vector<std::string> DropOldShards();

 private:
  const std::string directory_;
  // Serialized, since an absence of hours can leave millions.
  std::deque<std::string> records_;
  int64_t first_record_;
  std::vector<v1::SavedShard> shards_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_SPOOL_H_

#ifndef GRADMESH_WORKER_DAEMON_SPOOL_H_
#define GRADMESH_WORKER_DAEMON_SPOOL_H_

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::worker {

// Buffers an attempt's metric records and its notices of saved checkpoint shards until the
// coordinator acknowledges them. Every report repeats what is buffered, so a lost report or a
// restart of the coordinator loses nothing. The class is not thread-safe.
class Spool {
 public:
  static constexpr int kMaxRecordsPerReport = 20'000;

  explicit Spool(const v1::Task& task)
      : directory_(task.directory()), first_record_(task.train().first_record()) {}

  void Add(const v1::RankMessage& message);
  // Copies the buffer into `report`. Returns false, and leaves out the shards, if there are more
  // than `most_records` records.
  bool Fill(v1::AttemptReport& report, int most_records = kMaxRecordsPerReport) const;
  // Drops what the coordinator has stored. Returns whether another report should follow at once.
  bool Acknowledge(const v1::ReportReceipt::Entry& receipt);

  // Forgets all but each rank's two newest shards and its best one, and returns the files of the
  // others for the caller to delete. This keeps the disk from filling while the coordinator is
  // down.
  std::vector<std::string> DropOldShards();

 private:
  const std::string directory_;
  // Records are kept serialized, because an outage of hours can leave millions of them.
  std::deque<std::string> records_;
  int64_t first_record_;
  std::vector<v1::SavedShard> shards_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_SPOOL_H_

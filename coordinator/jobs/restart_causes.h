#ifndef GRADMESH_COORDINATOR_JOBS_RESTART_CAUSES_H_
#define GRADMESH_COORDINATOR_JOBS_RESTART_CAUSES_H_

#include <array>
#include <string_view>

// The reasons why an attempt can end early. They are the keys of Job.restarts_by_cause, and the
// values of a Prometheus label, so they must not change.
namespace gradmesh::coordinator::cause {

inline constexpr std::string_view kWorkerLost = "worker_lost";
inline constexpr std::string_view kRankDied = "rank_died";
inline constexpr std::string_view kRankError = "rank_error";
inline constexpr std::string_view kHang = "hang";
inline constexpr std::string_view kDamagedCheckpoint = "damaged_checkpoint";
inline constexpr std::string_view kDamagedData = "damaged_data";
inline constexpr std::string_view kStorageOutage = "storage_outage";
inline constexpr std::string_view kPreempted = "preempted";
inline constexpr std::string_view kDrained = "drained";
inline constexpr std::string_view kResized = "resized";

inline constexpr std::array kAll = {kWorkerLost,        kRankDied,    kRankError,     kHang,
                                    kDamagedCheckpoint, kDamagedData, kStorageOutage, kPreempted,
                                    kDrained,           kResized};

}  // namespace gradmesh::coordinator::cause

#endif  // GRADMESH_COORDINATOR_JOBS_RESTART_CAUSES_H_

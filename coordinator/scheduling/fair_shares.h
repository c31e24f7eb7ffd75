#ifndef GRADMESH_COORDINATOR_SCHEDULING_FAIR_SHARES_H_
#define GRADMESH_COORDINATOR_SCHEDULING_FAIR_SHARES_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace gradmesh::coordinator {

// Tracks the slots that each user holds and has recently held, and orders the queue by that. This
// class is part of the StateMachine, so it does no I/O and has no lock.
class FairShares {
 public:
  struct User {
    // Returns the exponential moving mean of `held`.
    double RecentSlots(absl::Time now) const;

    double share = 1;
    int quota = 0;  // 0 for none.
    int held = 0;
    // `recent` is the moving mean as it was at the time `since`.
    double recent = 0;
    absl::Time since;
    bool has_had_a_job = false;
  };

  // Among jobs of one priority, a higher standing comes first, regardless of the job's owner.
  enum class Standing {
    kOrdinary,
    // The job has been first in line. If it could lose that place again, it might never get enough
    // slots.
    kReserved,
    // The job was running, and lost its slots to a failure, a preemption, a drain or a resize.
    kReturning,
  };

  // What decides a job's place in the queue.
  struct Ticket {
    int64_t id;
    std::string_view owner;
    int priority;
    Standing standing = Standing::kOrdinary;
  };

  User& Of(std::string_view name);
  // Adds to the slots that the user holds. A negative number gives slots back.
  void Take(std::string_view name, int slots, absl::Time now);
  const std::map<std::string, User, std::less<>>& users() const { return users_; }

  // Visits all jobs in queue order: by priority, then by standing, then the user who holds the
  // least for their share, then by id. `tickets` must be sorted by id. Slots that `visit` takes
  // count at once for the order of the remaining jobs.
  void VisitInOrder(const std::vector<Ticket>& tickets, absl::Time now,
                    absl::FunctionRef<void(int64_t, const User&)> visit);

 private:
  std::map<std::string, User, std::less<>> users_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULING_FAIR_SHARES_H_

#ifndef GRADMESH_COORDINATOR_FAIR_SHARES_H_
#define GRADMESH_COORDINATOR_FAIR_SHARES_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace gradmesh::coordinator {

// What each user holds and has held, and whose turn follows from that. Part of the state machine,
// and as pure.
class FairShares {
 public:
  struct User {
    // A moving mean of `held`.
    double RecentSlots(absl::Time now) const;

    double share = 1;
    int quota = 0;  // 0 for none.
    int held = 0;
    double recent = 0;
    absl::Time since;
    bool has_had_a_job = false;
  };

  // Among jobs of one priority, a higher one comes first, whoever's it is.
  enum class Standing {
    kOrdinary,
    // It has been first in line. If it could lose that place again, it might never get enough
    // slots.
    kReserved,
    // It has had its turn, and lost its slots.
    kReturning,
  };

  struct Ticket {
    int64_t id;
    std::string_view owner;
    int priority;
    Standing standing = Standing::kOrdinary;
  };

  User& Of(std::string_view name);
  // `slots` is negative to give them back.
  void Take(std::string_view name, int slots, absl::Time now);
  const std::map<std::string, User, std::less<>>& users() const { return users_; }

  // Visits all jobs, which must come by id: by priority, then by standing, then of the user who has
  // the least for their share, then by id. Slots that are taken on the way count at once.
  void InTurn(const std::vector<Ticket>& tickets, absl::Time now,
              absl::FunctionRef<void(int64_t, const User&)> visit);

 private:
  std::map<std::string, User, std::less<>> users_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_FAIR_SHARES_H_

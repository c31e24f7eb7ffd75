#include "coordinator/scheduling/fair_shares.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <tuple>

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kHalfLife = absl::Hours(6);

auto Precedence(const FairShares::Ticket& ticket) {
  return std::pair(-ticket.priority, -static_cast<int>(ticket.standing));
}

}  // namespace

double FairShares::User::RecentSlots(absl::Time now) const {
  const double half_lives = std::max(0.0, absl::FDivDuration(now - since, kHalfLife));
  return held + (recent - held) * std::exp2(-half_lives);
}

FairShares::User& FairShares::Of(std::string_view name) {
  const auto found = users_.find(name);
  return found != users_.end() ? found->second : users_[std::string(name)];
}

void FairShares::Take(std::string_view name, int slots, absl::Time now) {
  User& user = Of(name);
  user.recent = user.RecentSlots(now);
  user.since = now;
  user.held += slots;
}

void FairShares::VisitInOrder(const std::vector<Ticket>& tickets, absl::Time now,
                              absl::FunctionRef<void(int64_t, const User&)> visit) {
  struct Line {
    const User* user = nullptr;
    std::vector<Ticket> tickets;
    size_t next = 0;
  };
  std::map<std::string_view, Line> lines;
  for (const Ticket& ticket : tickets) lines[ticket.owner].tickets.push_back(ticket);

  using Front = std::tuple<std::pair<int, int>, double, int64_t, Line*>;
  std::priority_queue<Front, std::vector<Front>, std::greater<>> fronts;
  const auto step_up = [&](Line& line) {
    if (line.next == line.tickets.size()) return;
    const Ticket& ticket = line.tickets[line.next++];
    const double load = (line.user->held + line.user->RecentSlots(now)) / line.user->share;
    fronts.emplace(Precedence(ticket), load, ticket.id, &line);
  };
  for (auto& [owner, line] : lines) {
    line.user = &Of(owner);
    std::ranges::stable_sort(line.tickets, {}, Precedence);
    step_up(line);
  }
  while (!fronts.empty()) {
    const auto [precedence, load, id, line] = fronts.top();
    fronts.pop();
    visit(id, *line->user);
    step_up(*line);
  }
}

}  // namespace gradmesh::coordinator

#include "coordinator/scheduler.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace gradmesh::coordinator {

Placement Place(int ranks, std::vector<Vacancy>& vacancies) {
  struct Host {
    int slots = 0;
    int free_slots = 0;
    std::vector<Vacancy*> vacancies;
  };
  std::map<std::string_view, Host> hosts;
  for (Vacancy& vacancy : vacancies) {
    Host& host = hosts[vacancy.worker->host()];
    host.slots += vacancy.worker->slots();
    host.free_slots += vacancy.free_slots;
    host.vacancies.push_back(&vacancy);
  }

  // The tightest fit keeps room elsewhere for larger jobs.
  Host* best = nullptr;
  int most_slots = 0;
  int most_free = 0;
  for (auto& [name, host] : hosts) {
    most_slots = std::max(most_slots, host.slots);
    most_free = std::max(most_free, host.free_slots);
    if (host.free_slots >= ranks && (!best || host.free_slots < best->free_slots)) best = &host;
  }
  if (hosts.empty()) return {.reason = "waiting for a worker to join"};
  if (most_slots < ranks) {
    return {.reason = absl::StrCat("waiting for more workers: it needs ", Counted(ranks, "slot"),
                                   " on one host, and the largest host has ", most_slots)};
  }
  if (best == nullptr) {
    return {.reason = absl::StrCat("waiting for ", Counted(ranks, "free slot"),
                                   " on one host; the most is ", most_free),
            .fits_later = true};
  }

  std::ranges::stable_sort(best->vacancies, std::greater(), &Vacancy::free_slots);
  Placement placement;
  for (Vacancy* vacancy : best->vacancies) {
    for (; vacancy->free_slots > 0 && std::ssize(placement.workers) < ranks;
         --vacancy->free_slots) {
      placement.workers.push_back(vacancy->worker);
    }
  }
  return placement;
}

}  // namespace gradmesh::coordinator

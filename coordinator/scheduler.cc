#include "coordinator/scheduler.h"

#include <algorithm>
#include <map>

#include <set>
#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace gradmesh::coordinator {
namespace {

bool HasGpus(const Vacancy& vacancy) { return !vacancy.worker->gpus().empty(); }

int Seats(const Vacancy& vacancy, v1::DeviceType device) {
  const v1::WorkerInfo& worker = *vacancy.worker;
  return device == v1::CPU ? worker.slots() : std::min(worker.slots(), worker.gpus_size());
}

int FreeSeats(const Vacancy& vacancy, v1::DeviceType device) {
  return device == v1::CPU ? vacancy.free_slots
                           : std::min<int>(vacancy.free_slots, std::ssize(vacancy.free_gpus));
}

Seat TakeSeat(Vacancy& vacancy, v1::DeviceType device) {
  --vacancy.free_slots;
  if (device == v1::CPU) return {vacancy.worker, nullptr};
  const v1::Gpu* gpu = vacancy.free_gpus.front();
  vacancy.free_gpus.erase(vacancy.free_gpus.begin());
  return {vacancy.worker, gpu};
}

struct Host {
  int seats = 0;
  int free_seats = 0;
  std::set<std::string_view> gpus;
  std::vector<Vacancy*> vacancies;
};

}  // namespace

v1::DeviceType DeviceFor(const v1::ResourceSpec& resources, const std::vector<Vacancy>& vacancies) {
  if (resources.device() == "auto")
    return std::ranges::any_of(vacancies, HasGpus) ? v1::CUDA : v1::CPU;
  return resources.device() == "cuda" ? v1::CUDA : v1::CPU;
}

Placement Place(const Demand& demand, std::vector<Vacancy>& vacancies) {
  if (vacancies.empty()) return {.reason = "no worker has joined"};
  if (demand.device == v1::CUDA && std::ranges::none_of(vacancies, HasGpus)) {
    const v1::WorkerInfo& example = *vacancies[0].worker;
    return {.reason = absl::StrCat("it needs a GPU, and no worker has one; on worker ",
                                   Quoted(example.name()), ", ", example.why_no_gpus())};
  }
  std::map<std::string_view, Host> hosts;
  for (Vacancy& vacancy : vacancies) {
    Host& host = hosts[vacancy.worker->host()];
    host.seats += Seats(vacancy, demand.device);
    host.free_seats += FreeSeats(vacancy, demand.device);
    for (const v1::Gpu& gpu : vacancy.worker->gpus()) host.gpus.insert(gpu.uuid());
    if (demand.device == v1::CUDA) host.seats = std::min<int>(host.seats, std::ssize(host.gpus));
    host.vacancies.push_back(&vacancy);
  }

  // A rank on the CPU should not keep a GPU idle. The tightest fit keeps room for larger jobs.
  const auto cost = [](const Host& host) { return std::pair(!host.gpus.empty(), host.free_seats); };
  Host* best = nullptr;
  int most_seats = 0;
  int most_free = 0;
  for (auto& [name, host] : hosts) {
    most_seats = std::max(most_seats, host.seats);
    most_free = std::max(most_free, host.free_seats);
    if (host.free_seats >= demand.ranks && (!best || cost(host) < cost(*best))) best = &host;
  }
  const std::string needed = Counted(demand.ranks, demand.device == v1::CPU ? "slot" : "GPU");
  if (most_seats < demand.ranks) {
    return {.reason = absl::StrCat("it needs ", needed, " on one host, and the largest host has ",
                                   most_seats)};
  }
  if (best == nullptr) {
    return {.reason = absl::StrCat("it needs ", needed,
                                   " on one host, and the most that are free is ", most_free),
            .fits_later = true};
  }

  std::ranges::stable_sort(best->vacancies, {}, [&](const Vacancy* vacancy) {
    return std::pair(HasGpus(*vacancy), -FreeSeats(*vacancy, demand.device));
  });
  Placement placement;
  for (Vacancy* vacancy : best->vacancies) {
    while (FreeSeats(*vacancy, demand.device) > 0 && std::ssize(placement.seats) < demand.ranks) {
      placement.seats.push_back(TakeSeat(*vacancy, demand.device));
    }
  }
  return placement;
}

}  // namespace gradmesh::coordinator

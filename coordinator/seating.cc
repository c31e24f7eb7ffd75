#include "coordinator/seating.h"

#include <algorithm>
#include <map>

#include "common/compiler/mesh/layout.h"

namespace gradmesh::coordinator {
namespace {

v1::JobSpec SizedTo(v1::JobSpec spec, int ranks) {
  spec.mutable_resources()->set_ranks(ranks);
  if (spec.layout().has_mesh()) {
    spec.mutable_layout()->mutable_mesh()->set_data(ranks / spec.layout().mesh().model());
  }
  return spec;
}

absl::StatusOr<CostedPlan> PlanFor(const v1::JobRecord& record, const std::vector<Seat>& seats) {
  const v1::Job& job = record.job();
  const v1::JobSpec spec = SizedTo(job.spec(), static_cast<int>(seats.size()));
  const Hardware hardware = HardwareOf(seats);
  CostedPlan last = {job.plan(), job.estimate()};
  if (RankCount(job.plan().mesh()) == std::ssize(seats) && Adapt(spec, hardware, last)) return last;
  return MakePlan(spec, record.train().data(), record.train().program(), hardware);
}

bool FitsBesideOthers(const std::vector<Seat>& seats, int64_t rank_bytes,
                      const std::vector<Vacancy>& vacancies) {
  std::map<std::string_view, int> ranks_on;
  for (const Seat& seat : seats) ++ranks_on[seat.worker->host()];
  return std::ranges::all_of(vacancies, [&](const Vacancy& vacancy) {
    const auto found = ranks_on.find(vacancy.worker->host());
    return found == ranks_on.end() || found->second <= RanksThatFit(vacancy, rank_bytes);
  });
}

bool HasDoubtfulWorker(const std::vector<Seat>& seats, const std::vector<Vacancy>& vacancies) {
  return std::ranges::any_of(vacancies, [&](const Vacancy& vacancy) {
    return vacancy.is_doubtful && std::ranges::count(seats, vacancy.worker, &Seat::worker) > 0;
  });
}

}  // namespace

Demand DemandOf(const v1::JobRecord& record, bool cluster_has_gpus) {
  const v1::JobSpec& spec = record.job().spec();
  const v1::ResourceSpec& resources = spec.resources();
  const int group = spec.layout().has_mesh() ? spec.layout().mesh().model() : 1;
  const int fewest = resources.has_min_ranks() ? resources.min_ranks() : resources.ranks();
  const bool wants_gpus = resources.device() == "auto"
                              ? cluster_has_gpus || resources.has_gpu_model()
                              : resources.device() == "cuda";
  const v1::DeviceType device = record.job().has_plan() ? record.job().plan().device()
                                : wants_gpus            ? v1::CUDA
                                                        : v1::CPU;
  return {.ranks = resources.ranks(),
          .min_ranks = static_cast<int>(CeilDiv(fewest, group) * group),
          .group = group,
          .device = device,
          .gpu_model = device == v1::CUDA ? resources.gpu_model() : ""};
}

void Occupy(const v1::JobRecord& record, std::vector<Vacancy>& vacancies) {
  const v1::JobRecord::Attempt& attempt = record.attempt();
  std::multimap<std::string_view, int> ranks_on;
  for (int rank = 0; rank < attempt.workers_size(); ++rank) {
    ranks_on.emplace(attempt.workers(rank).host(), rank);
  }
  for (Vacancy& vacancy : vacancies) {
    for (auto [next, end] = ranks_on.equal_range(vacancy.worker->host()); next != end; ++next) {
      const int rank = next->second;
      if (attempt.workers(rank).id() == vacancy.worker->id()) --vacancy.free_slots;
      if (!attempt.gpus().empty()) {
        std::erase_if(vacancy.free_gpus,
                      [&](const v1::Gpu* gpu) { return gpu->uuid() == attempt.gpus(rank); });
      } else if (record.has_train()) {
        vacancy.used_memory += record.job().estimate().ranks(rank).total();
      }
    }
  }
}

Hardware HardwareOf(const std::vector<Seat>& seats) {
  Hardware hardware = {.threads_per_rank = INT_MAX,
                       .host_bytes = INT64_MAX,
                       .gpu_bytes = seats[0].gpu ? INT64_MAX : 0};
  std::map<std::string_view, int> ranks_on;
  for (const auto& [worker, gpu] : seats) {
    hardware.threads_per_rank = std::min(hardware.threads_per_rank, worker->threads_per_slot());
    hardware.host_bytes =
        std::min(hardware.host_bytes, worker->memory_bytes() / ++ranks_on[worker->host()]);
    if (gpu != nullptr) hardware.gpu_bytes = std::min(hardware.gpu_bytes, gpu->memory_bytes());
  }
  return hardware;
}

std::vector<Seat> PreferredSeats(const v1::JobRecord& record, const Demand& demand,
                                 const std::vector<Vacancy>& vacancies) {
  std::vector<Seat> seats = SeatsFor(demand, vacancies);
  if (seats.empty() || std::ssize(seats) != record.last_gpus_size()) return seats;
  std::vector<Seat> last = SeatsOn(record.last_gpus(), demand, vacancies);
  // A job must be able to leave a worker on which it keeps failing.
  if (last.empty() ||
      (HasDoubtfulWorker(last, vacancies) && !HasDoubtfulWorker(seats, vacancies))) {
    return seats;
  }
  return last;
}

bool AreLastGpus(const v1::JobRecord& record, const std::vector<Seat>& seats) {
  return std::ranges::equal(seats, record.last_gpus(), [](const Seat& seat, const std::string& id) {
    return seat.gpu != nullptr && seat.gpu->uuid() == id;
  });
}

absl::StatusOr<Seating> FindSeating(const v1::JobRecord& record,
                                    const std::vector<Vacancy>& vacancies, Demand& demand) {
  absl::Status first_refusal;
  for (std::vector<Seat> seats; !(seats = PreferredSeats(record, demand, vacancies)).empty();) {
    absl::StatusOr<CostedPlan> costed = PlanFor(record, seats);
    if (!costed.ok()) {
      first_refusal.Update(costed.status());
      demand.too_small = INT64_MAX;
      for (const Seat& seat : seats) {
        demand.too_small = std::min(demand.too_small, MemoryOf(*seat.worker, demand.device));
      }
      continue;
    }
    const int64_t bytes =
        demand.device == v1::CUDA
            ? 0
            : std::ranges::max(costed->estimate.ranks(), {}, &v1::Estimate::Memory::total).total();
    if (bytes <= demand.rank_bytes || FitsBesideOthers(seats, bytes, vacancies)) {
      return Seating{std::move(seats), *std::move(costed)};
    }
    demand.rank_bytes = bytes;
  }
  first_refusal.Update(absl::UnavailableError("other jobs hold the memory that it needs"));
  return first_refusal;
}

}  // namespace gradmesh::coordinator

#include "coordinator/seating.h"

#include <algorithm>
#include <map>

#include "common/mesh/layout.h"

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

}  // namespace

Demand DemandOf(const v1::JobRecord& record, const std::vector<Vacancy>& vacancies) {
  const v1::JobSpec& spec = record.job().spec();
  const v1::ResourceSpec& resources = spec.resources();
  const int group = spec.layout().has_mesh() ? spec.layout().mesh().model() : 1;
  const int fewest = resources.has_min_ranks() ? resources.min_ranks() : resources.ranks();
  return {.ranks = resources.ranks(),
          .min_ranks = static_cast<int>(CeilDiv(fewest, group) * group),
          .group = group,
          .device = record.job().has_plan() ? record.job().plan().device()
                                            : DeviceFor(resources, vacancies)};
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

absl::StatusOr<Seating> FindSeating(const v1::JobRecord& record, std::vector<Vacancy> vacancies) {
  const Demand demand = DemandOf(record, vacancies);
  const auto memory_of = [&](const v1::WorkerInfo* worker) {
    return demand.device == v1::CUDA && !worker->gpus().empty() ? worker->gpus(0).memory_bytes()
                                                                : worker->memory_bytes();
  };
  absl::Status first_refusal;
  for (std::vector<Seat> seats; !(seats = Place(demand, vacancies).seats).empty();) {
    absl::StatusOr<CostedPlan> costed = PlanFor(record, seats);
    if (costed.ok()) return Seating{std::move(seats), *std::move(costed)};
    first_refusal.Update(costed.status());
    int64_t least = INT64_MAX;
    for (const Seat& seat : seats) least = std::min(least, memory_of(seat.worker));
    std::erase_if(vacancies,
                  [&](const Vacancy& vacancy) { return memory_of(vacancy.worker) <= least; });
  }
  return first_refusal;
}

}  // namespace gradmesh::coordinator

#ifndef GRADMESH_TESTS_SIMULATION_SIMULATED_WORKER_H_
#define GRADMESH_TESTS_SIMULATION_SIMULATED_WORKER_H_

#include <map>
#include <random>
#include <set>
#include <string>

#include "absl/time/time.h"
#include "worker/daemon/spool.h"

// These classes stand in for workers and their ranks. They keep to the real protocol, and buffer
// their records and shards as a real worker does.
namespace gradmesh::simulation {

inline constexpr absl::Duration kTick = absl::Milliseconds(400);

using Key = std::pair<int64_t, int>;  // Job and attempt number.

inline Key KeyOf(const v1::AttemptId& attempt) { return {attempt.job(), attempt.number()}; }

// The ranks of one attempt. They take a step only when all are there and alive.
struct Gang {
  void Step();

  v1::Task task;
  int64_t step = 0;
  // Each rank that has started has an entry, with the messages that its worker has yet to take.
  std::map<int, std::vector<v1::RankMessage>> unsent;
  v1::Guidance guidance;
  int64_t requests_seen = 0;
  bool is_broken = false;
  bool is_deadlocked = false;
  bool has_finished = false;
};

// Counts how often each thing has happened, so that a test can tell that it did.
using Tally = std::map<std::string, int>;

// What the parts of a simulation share: the clock, the random numbers, the faults and the ranks.
struct World {
  explicit World(uint64_t seed) : random(seed) {}

  bool Chance(double probability) { return std::bernoulli_distribution(probability)(random); }
  int Below(size_t limit) { return static_cast<int>(random() % limit); }
  // Decides whether a fault strikes now, and counts it if so.
  bool Fault(const std::string& name, double probability) {
    return has_faults && Chance(probability) && ++tally[name] > 0;
  }

  std::mt19937_64 random;
  absl::Time now;
  bool has_faults = true;
  Tally tally;
  std::map<Key, Gang> gangs;
  // The damaged checkpoints, by job and step. Ranks find out when they load one.
  std::set<std::pair<int64_t, int64_t>> damaged;
  std::set<std::pair<Key, int>> started_ranks;
};

class SimulatedWorker {
 public:
  SimulatedWorker(World& world, const std::string& name, int host, int slots);
  // The worker's ranks die with it.
  ~SimulatedWorker();

  const v1::WorkerInfo& info() const { return info_; }
  uint64_t revision() const { return revision_; }
  bool is_idle() const { return attempts_.empty(); }

  void Obey(const v1::AssignmentSet& assigned);
  void Acknowledge(const v1::ReportReceipt& receipt);
  void Tick();
  v1::WorkerReport Report();

  bool is_draining = false;
  absl::Time frozen_until = absl::InfinitePast();
  absl::Time cut_until = absl::InfinitePast();
  // Until this time, every attempt that starts on this worker fails through the host's fault.
  absl::Time broken_until = absl::InfinitePast();

 private:
  struct Attempt {
    v1::Assignment assignment;
    worker::Spool spool;
    std::map<int, v1::Outcome> outcomes;
    bool has_started = false;
    bool is_retired = false;
  };

  void Start(Attempt& attempt);
  void Collect(Attempt& attempt, Gang& gang);

  World& world_;
  v1::WorkerInfo info_;
  uint64_t revision_ = 0;
  int64_t reports_ = 0;
  std::map<Key, Attempt> attempts_;
};

}  // namespace gradmesh::simulation

#endif  // GRADMESH_TESTS_SIMULATION_SIMULATED_WORKER_H_

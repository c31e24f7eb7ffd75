#ifndef GRADMESH_TESTS_SIMULATION_SIMULATED_COORDINATOR_H_
#define GRADMESH_TESTS_SIMULATION_SIMULATED_COORDINATOR_H_

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "coordinator/state_machine.h"
#include "tests/simulation/simulated_worker.h"

namespace gradmesh::simulation {

// Every simulated job takes this many steps, and keeps this many checkpoints.
inline constexpr int kSteps = 30;
inline constexpr int kKeep = 2;

// Does what the real coordinator does around its state machine, with a database and jobs' folders
// in memory. Effects are slow or fail, and each is checked against what is stored.
class SimulatedCoordinator {
 public:
  using Effects = coordinator::Effects;
  using StateMachine = coordinator::StateMachine;

  struct Folder {
    std::vector<int64_t> metrics;
    std::set<int64_t> checkpoints;
    bool has_model = false;
    // The work on one folder runs in order, so none runs before this time.
    absl::Time busy_until;
  };

  explicit SimulatedCoordinator(World& world) : world_(world) {}

  // The state machine is absent while the coordinator is down.
  std::optional<StateMachine>& machine() { return machine_; }
  std::map<int64_t, v1::JobRecord>& database() { return database_; }
  const std::map<int64_t, Folder>& folders() const { return folders_; }

  void Start();
  // Loses the state machine, and all work and answers that are under way.
  void Kill();
  // Runs the state machine, and the background tasks that are due, until nothing is left to do.
  void Run();

 private:
  // One piece of the coordinator's background work, or the delivery of its answer.
  struct BackgroundTask {
    std::function<void()> run;
    bool is_answer = false;
  };

  absl::Duration Lag(const std::string& fault);
  void InBackground(std::function<void()> work);
  void InFolder(int64_t id, std::function<void()> work);
  // Delivers an answer about a job, or about the database if `id` is 0.
  void Answer(int64_t id, std::function<void()> deliver);
  void NoteIfStale(const std::string& work, const v1::AttemptId& attempt);
  void StartEffects();
  void StartSave(const std::set<int64_t>& ids);
  absl::Status StatusOfDisk(const std::string& fault, double probability);
  void Store(const v1::JobRecord& record);
  void StartFolderWork(const Effects& effects);
  void Append(const Effects::Append& append);
  void Commit(const Effects::Commit& commit);
  coordinator::RewindResult Rewind(int64_t id);
  void CheckSlots() const;

  World& world_;
  std::optional<StateMachine> machine_;
  std::multimap<absl::Time, BackgroundTask> background_;
  int64_t answers_ = 0;
  std::map<int64_t, int64_t> newest_answer_;  // The key is a job's id.
  std::map<int64_t, v1::JobRecord> database_;
  std::map<int64_t, Folder> folders_;
};

}  // namespace gradmesh::simulation

#endif  // GRADMESH_TESTS_SIMULATION_SIMULATED_COORDINATOR_H_

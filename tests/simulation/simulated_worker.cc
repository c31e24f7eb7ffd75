#include "tests/simulation/simulated_worker.h"

#include "common/compiler/mesh/layout.h"
#include "tests/unit/support.h"

namespace gradmesh::simulation {

void Gang::Step() {
  const int ranks = RankCount(task.train().plan().mesh());
  if (!task.has_train() || std::ssize(unsent) < ranks || is_broken || is_deadlocked ||
      has_finished) {
    return;
  }
  const int64_t last = task.spec().train().steps();
  const bool takes_step = step < last;
  step += takes_step ? 1 : 0;
  has_finished = step == last || guidance.stop();
  const bool is_asked = std::exchange(requests_seen, guidance.checkpoint_requests()) !=
                        guidance.checkpoint_requests();
  for (auto& [rank, messages] : unsent) {
    v1::RankMessage& message = messages.emplace_back();
    if (takes_step && rank == 0) message.add_records()->mutable_step()->set_step(step);
    if (takes_step &&
        (has_finished || is_asked || step % task.spec().checkpoint().every_steps() == 0)) {
      v1::SavedShard& shard = *message.add_saved();
      shard.set_rank(rank);
      shard.mutable_state()->mutable_position()->set_step(step);
      shard.mutable_state()->set_records(step);
      shard.add_files()->set_name(absl::StrCat(task.attempt().number()));
    }
    if (!has_finished) continue;
    message.mutable_outcome()->set_rank(rank);
    message.mutable_outcome()->mutable_trained()->set_was_stopped(step < last);
  }
}

SimulatedWorker::SimulatedWorker(World& world, const std::string& name, int host, int slots)
    : world_(world) {
  info_.set_id(absl::StrCat(name, "-", world.random()));
  info_.set_name(name);
  info_.set_host(absl::StrCat("host-", host));
  info_.set_address(absl::StrCat("10.0.0.", host));
  info_.set_slots(slots);
  info_.set_threads_per_slot(1);
}

SimulatedWorker::~SimulatedWorker() {
  for (const auto& [key, attempt] : attempts_) world_.gangs[key].is_broken |= attempt.has_started;
}

void SimulatedWorker::Obey(const v1::AssignmentSet& assigned) {
  revision_ = assigned.revision();
  for (auto& [key, attempt] : attempts_) {
    attempt.is_retired |= std::ranges::none_of(assigned.assignments(), [&](const auto& ordered) {
      return KeyOf(ordered.task().attempt()) == key;
    });
  }
  for (const v1::Assignment& ordered : assigned.assignments()) {
    Attempt& attempt = attempts_
                           .try_emplace(KeyOf(ordered.task().attempt()),
                                        Attempt{ordered, worker::Spool(ordered.task())})
                           .first->second;
    EXPECT_FALSE(attempt.is_retired) << "an attempt that had ended was ordered again";
    attempt.assignment = ordered;
  }
}

void SimulatedWorker::Acknowledge(const v1::ReportReceipt& receipt) {
  for (const v1::ReportReceipt::Entry& entry : receipt.stored()) {
    if (const auto found = attempts_.find(KeyOf(entry.attempt())); found != attempts_.end()) {
      found->second.spool.Acknowledge(entry);
    }
  }
}

void SimulatedWorker::Tick() {
  for (auto& [key, attempt] : attempts_) {
    if (attempt.is_retired) {
      world_.gangs[key].is_broken = true;
    } else if (attempt.has_started) {
      Collect(attempt, world_.gangs[key]);
    } else if (world_.Chance(0.5)) {
      Start(attempt);
    }
  }
  std::erase_if(attempts_,
                [&](const auto& entry) { return entry.second.is_retired && world_.Chance(0.5); });
}

v1::WorkerReport SimulatedWorker::Report() {
  v1::WorkerReport report;
  *report.mutable_worker() = info_;
  report.set_sequence(++reports_);
  report.set_draining(is_draining);
  report.set_leaving(is_draining && is_idle());
  for (const auto& [key, attempt] : attempts_) {
    v1::AttemptReport& entry = *report.add_attempts();
    *entry.mutable_attempt() = attempt.assignment.task().attempt();
    entry.set_slots(attempt.assignment.ranks_size());
    if (attempt.is_retired || !attempt.has_started) continue;
    attempt.spool.Fill(entry);
    for (const auto& [rank, outcome] : attempt.outcomes) *entry.add_outcomes() = outcome;
    const Gang& gang = world_.gangs[key];
    for (const int rank : attempt.assignment.ranks()) {
      v1::RankStatus& status = *entry.add_statuses();
      status.set_rank(rank);
      status.set_step(gang.step);
      status.set_phase(gang.step > gang.task.train().first_record() ? v1::RankStatus::TRAINING
                                                                    : v1::RankStatus::STARTING);
      status.set_is_waiting(true);
    }
  }
  return report;
}

void SimulatedWorker::Start(Attempt& attempt) {
  attempt.has_started = true;
  const v1::Task& task = attempt.assignment.task();
  if (world_.now < broken_until) {
    world_.gangs[KeyOf(task.attempt())].is_broken = true;
    const int rank = attempt.assignment.ranks(0);
    attempt.outcomes[rank].set_rank(rank);
    attempt.outcomes[rank].set_blame(v1::Outcome::HOST);
    attempt.outcomes[rank].mutable_failure()->set_message("a broken disk");
    return;
  }
  if (task.has_prepare()) {
    *attempt.outcomes[0].mutable_prepared() = SmallData();
    return;
  }
  Gang& gang = world_.gangs[KeyOf(task.attempt())];
  gang.task = task;
  gang.step = task.train().first_record();
  for (const int rank : attempt.assignment.ranks()) {
    EXPECT_TRUE(world_.started_ranks.emplace(KeyOf(task.attempt()), rank).second)
        << "a rank was started twice";
    gang.unsent[rank];
    if (!world_.damaged.contains({task.attempt().job(), gang.step})) continue;
    gang.is_deadlocked = true;
    attempt.outcomes[rank].set_rank(rank);
    attempt.outcomes[rank].set_blame(v1::Outcome::CHECKPOINT);
    attempt.outcomes[rank].mutable_failure()->set_message("damaged");
  }
}

void SimulatedWorker::Collect(Attempt& attempt, Gang& gang) {
  for (const int rank : attempt.assignment.ranks()) {
    if (rank == 0) gang.guidance = attempt.assignment.guidance();
    for (const v1::RankMessage& message : std::exchange(gang.unsent[rank], {})) {
      attempt.spool.Add(message);
      if (message.has_outcome()) attempt.outcomes[rank] = message.outcome();
    }
    if (!gang.is_broken || attempt.outcomes.contains(rank)) continue;
    attempt.outcomes[rank].set_rank(rank);
    attempt.outcomes[rank].set_blame(v1::Outcome::DEATH);
    attempt.outcomes[rank].mutable_failure()->set_message("died");
  }
}

}  // namespace gradmesh::simulation

#include "coordinator/engine.h"

#include <utility>

namespace gradmesh::coordinator {
namespace {

// Ticks come several times a second, so a longer gap means that the process was stopped or that the
// clock was set.
constexpr absl::Duration kStandstill = absl::Seconds(1);

}  // namespace

Engine::Engine(const StateMachine::Options& options, FileSystem& files, Store& store)
    : machine_(options),
      executor_(files, store,
                [this](absl::FunctionRef<void(StateMachine&)> answer) { Update(answer); }) {}

Engine::~Engine() {
  Stop();
  // The StateMachine must not advance any more: no heartbeat can arrive, so it would take every
  // worker for lost, and restart jobs that the next coordinator can adopt.
  executor_.AwaitIdle();
}

void Engine::Update(absl::FunctionRef<void(StateMachine&)> event) {
  const absl::MutexLock lock(mutex_);
  const absl::Time now = ReadClock();
  event(machine_);
  executor_.Start(machine_.TakeEffects(), machine_, now);
}

absl::Status Engine::TryUpdate(absl::FunctionRef<absl::Status(StateMachine&)> event) {
  absl::Status status;
  Update([&](StateMachine& machine) { status = event(machine); });
  return status;
}

bool Engine::Await(absl::FunctionRef<bool(const StateMachine&)> is_done,
                   absl::Time deadline) const {
  const auto is_over = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_stopping_ || is_done(machine_);
  };
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithDeadline(absl::Condition(&is_over), deadline);
  return is_done(machine_);
}

absl::Duration Engine::Tick(absl::Duration timeout) {
  const auto is_due = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return machine_.is_due() || is_stopping_;
  };
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&is_due), timeout);
  const absl::Time now = ReadClock();
  machine_.Advance();
  executor_.Start(machine_.TakeEffects(), machine_, now);
  return absl::Now() - now;
}

void Engine::Flush() {
  do {
    Tick(absl::ZeroDuration());
    executor_.AwaitIdle();
  } while (Read([](const StateMachine& machine) { return machine.is_due(); }));
}

void Engine::Stop() {
  const absl::MutexLock lock(mutex_);
  is_stopping_ = true;
  executor_.Stop();
}

bool Engine::is_stopping() const {
  const absl::MutexLock lock(mutex_);
  return is_stopping_;
}

absl::Time Engine::ReadClock() {
  const absl::Time now = absl::Now();
  const absl::Duration gap = now - std::exchange(last_event_, now);
  if (absl::AbsDuration(gap) > kStandstill) machine_.Postpone(gap);
  machine_.SetTime(now);
  return now;
}

}  // namespace gradmesh::coordinator

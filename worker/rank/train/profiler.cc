#include "worker/rank/train/profiler.h"

#include <unistd.h>

#include <algorithm>
#include <map>

#include "ATen/record_function.h"
#include "common/base/status.h"
#include "common/storage/job_files.h"
#include "nlohmann/json.hpp"

namespace gradmesh::rank {
namespace {

// The first steps allocate memory and compile kernels, so the trace skips them if it can.
constexpr int64_t kUntypicalSteps = 20;

struct Observation : at::ObserverContext {
  explicit Observation(const at::RecordFunction& call)
      : span(call.scope() == at::RecordScope::BACKWARD_FUNCTION ? "backward" : "aten",
             call.name()) {}

  Trace::Span span;
};

std::unique_ptr<at::ObserverContext> Observe(const at::RecordFunction& call) {
  return std::make_unique<Observation>(call);
}

// Formats the events as list items in the Trace Event Format, each with a comma before it.
std::string Format(const std::vector<Trace::Event>& events, int rank,
                   Trace::Clock::time_point start) {
  std::string text;
  const auto add = [&](nlohmann::json item) {
    item["pid"] = rank + 1;  // Perfetto takes 0 for the system's idle process.
    absl::StrAppend(&text, ",\n",
                    item.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  };
  const auto microseconds = [](Trace::Clock::duration time) {
    return std::chrono::duration<double, std::micro>(time).count();
  };
  add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", absl::StrCat("rank ", rank)}}}});
  std::map<int, std::string_view> threads = {{gettid(), "training"}};
  for (const Trace::Event& event : events) {
    if (event.begin < start) continue;
    threads.try_emplace(event.thread, event.category);
    nlohmann::json item = {{"ph", "X"},
                           {"cat", event.category},
                           {"name", event.name},
                           {"tid", event.thread},
                           {"ts", microseconds(event.begin - start)},
                           {"dur", microseconds(event.end - event.begin)}};
    if (!event.detail.empty()) item["args"]["of"] = event.detail;
    add(std::move(item));
  }
  for (const auto& [thread, name] : threads) {
    add({{"ph", "M"}, {"name", "thread_name"}, {"tid", thread}, {"args", {{"name", name}}}});
  }
  return text;
}

// Gives the first rank the text of each rank in turn, so that it never holds them all.
absl::Status Collect(comm::Communicator& ranks, const std::string& text,
                     absl::FunctionRef<void(std::string_view)> take) {
  std::vector<int64_t> sizes(ranks.size());
  sizes[ranks.rank()] = std::ssize(text);
  GM_RETURN_IF_ERROR(
      ranks.AllReduce({}, sizes.data(), ranks.size(), comm::Type::kInt64, comm::Reduction::kSum));
  const bool is_first = ranks.rank() == 0;
  for (int sender = 0; sender < ranks.size(); ++sender) {
    std::vector<Range> to(ranks.size());
    std::vector<Range> from(ranks.size());
    if (ranks.rank() == sender) to[0] = {0, sizes[sender]};
    if (is_first) from[sender] = {0, sizes[sender]};
    std::string received(from[sender].size(), '\0');
    GM_RETURN_IF_ERROR(ranks.AllToAll({}, text.data(), to, received.data(), from));
    if (is_first) take(received);
  }
  return absl::OkStatus();
}

}  // namespace

Profiler::Profiler(FileSystem& files, const v1::Task& task, const RankContext& context,
                   RankReporter& reporter, Range steps)
    : files_(files), task_(task), context_(context), reporter_(reporter) {
  const int64_t count = task.spec().profile().steps();
  const int64_t first =
      steps.begin + 1 + std::clamp<int64_t>(steps.size() - count, 0, kUntypicalSteps);
  traced_ = {first, first + count};
}

Profiler::~Profiler() {
  if (callback_) Stop();
}

absl::Status Profiler::BeforeStep(int64_t step) {
  if (step >= traced_.end) return Finish();
  if (step == traced_.begin) {
    // Ranks leave this barrier at nearly the same time, which is a better origin than their hosts'
    // clocks.
    int64_t nothing = 0;
    GM_RETURN_IF_ERROR(context_.host_world().AllReduce({}, &nothing, 1, comm::Type::kInt64,
                                                       comm::Reduction::kSum));
    start_ = Trace::Clock::now();
    Trace::Start();
    callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(Observe).scopes(
        {at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
  }
  if (callback_) const Trace::Span mark("step", absl::StrCat("step ", step));
  return absl::OkStatus();
}

absl::Status Profiler::Finish() {
  if (!callback_) return absl::OkStatus();
  const std::vector<Trace::Event> events = Stop();
  if (std::ssize(events) == Trace::kMostEvents) {
    reporter_.Warn(
        "the profile ends early, because a rank has reached its limit of events; lower "
        "profile.steps");
  }
  std::string text = Format(events, context_.rank(), start_);
  if (context_.rank() == 0) text.replace(0, 1, R"({"traceEvents":[)");
  if (context_.rank() == context_.world().size() - 1) text += "\n]}\n";
  const std::string path = JoinPath(task_.directory(), job_files::kProfile);
  absl::StatusOr<std::unique_ptr<Writer>> file = nullptr;
  if (context_.rank() == 0) file = files_.Create(path, /*expected_bytes=*/0);
  absl::Status written = file.status();
  GM_RETURN_IF_ERROR(Collect(context_.host_world(), text, [&](std::string_view part) {
    if (written.ok()) written = (*file)->Append(part);
  }));
  if (context_.rank() == 0 && written.ok()) written = (*file)->Commit();
  if (!written.ok()) reporter_.Warn(absl::StrCat("cannot save the profile: ", written.message()));
  return absl::OkStatus();
}

std::vector<Trace::Event> Profiler::Stop() {
  at::removeCallback(*std::exchange(callback_, std::nullopt));
  return Trace::Stop();
}

}  // namespace gradmesh::rank

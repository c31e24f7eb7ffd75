// The in-process tracer behind `--profile`.

#ifndef GRADMESH_COMMON_BASE_TRACE_H_
#define GRADMESH_COMMON_BASE_TRACE_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace gradmesh {

// Records what the threads of this process do between Start and Stop. While it is off, a Span only
// checks a flag. All methods are thread-safe.
class Trace {
 public:
  using Clock = std::chrono::steady_clock;

  struct Event {
    std::string_view category;  // This must be a string literal.
    std::string name;
    std::string detail;
    Clock::time_point begin;
    Clock::time_point end;
    int thread = 0;
  };

  // Records an event that lasts from its construction to its destruction.
  class Span {
   public:
    Span(std::string_view category, std::string_view name, std::string_view detail = "") {
      if (!IsOn()) return;
      event_ = std::make_unique<Event>(
          Event{category, std::string(name), std::string(detail), Clock::now()});
    }
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span() {
      if (!event_) return;
      event_->end = Clock::now();
      Add(std::move(*event_));
    }

   private:
    std::unique_ptr<Event> event_;
  };

  // Events beyond this number are dropped.
  static constexpr int64_t kMostEvents = 250'000;

  static void Start();
  // Turns tracing off, and returns the events since Start.
  static std::vector<Event> Stop();
  static bool IsOn() { return is_on_.load(std::memory_order_relaxed); }
  // Records an event as one of the calling thread, if tracing is on.
  static void Add(Event event);

 private:
  static inline std::atomic<bool> is_on_ = false;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_TRACE_H_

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

// What the threads of this process do and when, between Start and Stop. Thread-safe.
class Trace {
 public:
  using Clock = std::chrono::steady_clock;

  struct Event {
    std::string_view category;  // A literal.
    std::string name;
    std::string detail;
    Clock::time_point begin;
    Clock::time_point end;
    int thread = 0;
  };

  // An event that lasts as long as this does.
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

  // It drops those that come after so many.
  static constexpr int64_t kMostEvents = 250'000;

  static void Start();
  static std::vector<Event> Stop();
  static bool IsOn() { return is_on_.load(std::memory_order_relaxed); }
  // For the calling thread.
  static void Add(Event event);

 private:
  static inline std::atomic<bool> is_on_ = false;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_TRACE_H_

#include "worker/data/pipeline.h"

#include <optional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/base/status.h"

namespace gradmesh::data {
namespace {

constexpr size_t kBadRowsShown = 5;

// Hands blocks out to threads, and lets the threads commit them in the same order.
class BlockSequencer {
 public:
  explicit BlockSequencer(RowSource& source) : source_(source) {}

  struct Ticket {
    int64_t number;
    absl::StatusOr<RowSource::Parser> parser;
    double share;
  };

  // Returns the next block to parse, or nothing at the end of the file or after an error.
  std::optional<Ticket> NextTicket() {
    const absl::MutexLock lock(reading_);
    if (is_over_) return std::nullopt;
    absl::StatusOr<RowSource::Parser> parser = source_.Next();
    is_over_ = !parser.ok() || *parser == nullptr;
    if (parser.ok() && *parser == nullptr) return std::nullopt;
    return Ticket{issued_++, std::move(parser), source_.share_read()};
  }

  // Runs `work` once all earlier blocks are done. Returns false after any error.
  bool InTurn(int64_t number, absl::FunctionRef<absl::Status()> work) {
    const auto is_next = [&]() ABSL_SHARED_LOCKS_REQUIRED(committing_) {
      return committed_ == number;
    };
    const absl::MutexLock lock(committing_, absl::Condition(&is_next));
    if (status_.ok()) status_ = work();
    ++committed_;
    return status_.ok();
  }

  absl::Status status() {
    const absl::MutexLock lock(committing_);
    return status_;
  }

 private:
  absl::Mutex reading_;
  RowSource& source_ ABSL_GUARDED_BY(reading_);
  int64_t issued_ ABSL_GUARDED_BY(reading_) = 0;
  bool is_over_ ABSL_GUARDED_BY(reading_) = false;

  absl::Mutex committing_;
  int64_t committed_ ABSL_GUARDED_BY(committing_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(committing_);
};

}  // namespace

absl::Status ForEachBlock(RowSource& source, int threads,
                          absl::FunctionRef<void(RowBlock&, int)> process,
                          absl::FunctionRef<absl::Status(RowBlock&, int, double)> commit) {
  BlockSequencer sequencer(source);
  const auto work = [&](int thread) {
    RowBlock block(source.facts());
    while (std::optional<BlockSequencer::Ticket> ticket = sequencer.NextTicket()) {
      block.Clear();
      const absl::Status parsed =
          ticket->parser.ok() ? (*ticket->parser)(block) : ticket->parser.status();
      if (parsed.ok()) process(block, thread);
      const auto finish = [&] {
        return parsed.ok() ? commit(block, thread, ticket->share) : parsed;
      };
      if (!sequencer.InTurn(ticket->number, finish)) return;
    }
  };
  {
    std::vector<std::jthread> others;
    for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, thread);
    work(0);
  }
  return sequencer.status();
}

absl::Status BadRows::Add(const RowBlock& block) {
  for (const auto& [row, fault] : block.faults()) {
    const bool is_excused = excuses_empty_ && block.is_empty(row);
    excused_ += is_excused ? 1 : 0;
    if (++count_ - excused_ > allowed_) {
      if (allowed_ == 0) return BadInput(fault);
      return BadInput(fault, ". That is one bad row more than the ", allowed_,
                      " of data.max_bad_rows");
    }
    if (first_.size() == kBadRowsShown) continue;
    first_.push_back(is_excused ? block.file().Place(block.line(row)) +
                                      ": this row has no value, so its result is null"
                                : "a bad row: " + fault);
  }
  return absl::OkStatus();
}

std::vector<std::string> BadRows::Warnings() const {
  std::vector<std::string> warnings = first_;
  if (count_ > 0) warnings.push_back("left out " + Counted(count_, "bad row"));
  return warnings;
}

}  // namespace gradmesh::data

#include "worker/comm/mpi/mpi_communicator.h"

#include <deque>
#include <functional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/base/status.h"
#include "worker/comm/comm_progress.h"
#include "worker/comm/mpi/channel.h"

namespace gradmesh::comm {
namespace {

// Runs asynchronous collectives in order, on a thread and a channel of its own, because MPI makes
// progress only inside its calls.
class BackgroundThread {
 public:
  using Exchange = std::function<absl::Status(Channel&)>;

  explicit BackgroundThread(Channel channel)
      : channel_(std::move(channel)), thread_([this] { Serve(); }) {}

  ~BackgroundThread() {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }

  void Add(Exchange exchange) {
    const absl::MutexLock lock(mutex_);
    queue_.push_back(std::move(exchange));
  }

  absl::Status Finish() {
    const absl::MutexLock lock(mutex_, absl::Condition(this, &BackgroundThread::IsIdle));
    return status_;
  }

 private:
  bool IsIdle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return queue_.empty(); }
  bool ShouldWake() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopping_ || !IsIdle(); }

  void Serve() {
    while (true) {
      Exchange exchange;
      {
        const absl::MutexLock lock(mutex_, absl::Condition(this, &BackgroundThread::ShouldWake));
        if (stopping_) return;
        exchange = queue_.front();
      }
      const Trace::Span span("exchange", "in the background");
      const absl::Status status = exchange(channel_);
      const absl::MutexLock lock(mutex_);
      status_.Update(status);
      queue_.pop_front();
    }
  }

  Channel channel_;
  absl::Mutex mutex_;
  std::deque<Exchange> queue_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

// This class leaves its MPI communicators to MPI_Finalize. Freeing one is a collective call, which
// a rank that is unwinding from an error must not make.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MPI_Comm comm, std::shared_ptr<Traffic> traffic)
      : channel_(comm, std::move(traffic)) {}

  int rank() const override { return channel_.rank(); }
  int size() const override { return channel_.size(); }
  const Traffic& traffic() const override { return *channel_.traffic(); }

  absl::StatusOr<std::unique_ptr<Communicator>> Split(int group) override {
    const CommProgress::Wait wait("split");
    MPI_Comm comm = MPI_COMM_NULL;
    GM_RETURN_IF_ERROR(
        CheckMpi(MPI_Comm_split(channel_.comm(), group, rank(), &comm), "MPI_Comm_split"));
    return std::make_unique<MpiCommunicator>(comm, channel_.traffic());
  }

  absl::Status AllReduce(Stream /*stream*/, void* data, int64_t count, Type type,
                         Reduction reduction) override {
    const CommProgress::Wait wait("all-reduce");
    return channel_.AllReduce(data, count, type, reduction);
  }

  absl::Status StartSum(Stream /*stream*/, void* data, int64_t count, Type type,
                        bool scattered) override {
    return Start([=](Channel& channel) {
      return scattered ? channel.ReduceEvenShares(data, count, type, Reduction::kSum)
                       : channel.AllReduce(data, count, type, Reduction::kSum);
    });
  }

  absl::Status StartGather(Stream /*stream*/, void* data, std::span<const Range> shares) override {
    return Start([data, from = std::vector(shares.begin(), shares.end())](Channel& channel) {
      return channel.AllToAll(data, std::vector(from.size(), from[channel.rank()]), data, from);
    });
  }

  absl::Status FinishStarted(Stream /*stream*/) override {
    const CommProgress::Wait wait("wait for the background");
    return background_ == nullptr ? absl::OkStatus() : background_->Finish();
  }

  absl::Status ReduceScatter(Stream /*stream*/, const void* send, std::span<const Range> shares,
                             void* receive, Type type) override {
    const CommProgress::Wait wait("reduce-scatter");
    return channel_.ReduceScatter(send, shares, receive, type, Reduction::kSum);
  }

  absl::Status AllToAll(Stream /*stream*/, const void* send, std::span<const Range> to,
                        void* receive, std::span<const Range> from) override {
    const CommProgress::Wait wait("all-to-all");
    return channel_.AllToAll(send, to, receive, from);
  }

  absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> is_done) override {
    absl::StatusOr<bool> done = is_done();
    for (; done.ok() && !*done; done = is_done()) std::this_thread::yield();
    return done.status();
  }

  absl::Status Close() override { return FinishStarted({}); }

 private:
  absl::Status Start(BackgroundThread::Exchange exchange) {
    if (background_ == nullptr) {
      const CommProgress::Wait wait("duplicate");
      MPI_Comm comm = MPI_COMM_NULL;
      GM_RETURN_IF_ERROR(CheckMpi(MPI_Comm_dup(channel_.comm(), &comm), "MPI_Comm_dup"));
      background_ = std::make_unique<BackgroundThread>(Channel(comm, channel_.traffic()));
    }
    background_->Add(std::move(exchange));
    return absl::OkStatus();
  }

  Channel channel_;
  std::unique_ptr<BackgroundThread> background_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> StartMpi() {
  const CommProgress::Wait wait("start");
  int provided = 0;
  GM_RETURN_IF_ERROR(CheckMpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided),
                              "MPI_Init_thread"));
  if (provided < MPI_THREAD_MULTIPLE) {
    return absl::FailedPreconditionError("this MPI was built without MPI_THREAD_MULTIPLE");
  }
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  return std::make_unique<MpiCommunicator>(MPI_COMM_WORLD, std::make_shared<Traffic>());
}

void StopMpi() { MPI_Finalize(); }

}  // namespace gradmesh::comm

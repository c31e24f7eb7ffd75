#include "worker/comm/nccl/nccl_communicator.h"

#include <algorithm>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"
#include "worker/comm/nccl/lane.h"

namespace gradmesh::comm {
namespace {

ncclDataType_t ToNccl(Type type) {
  return type == Type::kFloat32 ? ncclFloat32 : type == Type::kFloat64 ? ncclFloat64 : ncclInt64;
}

// NCCL's own scatters and gathers take only these.
bool AreEqualAndConsecutive(std::span<const Range> shares) {
  return std::ranges::adjacent_find(shares, [](Range a, Range b) {
           return a.end != b.begin || a.size() != b.size();
         }) == shares.end();
}

// Makes post(peer) for each of `size` peers, up to the first error.
ncclResult_t ForEachPeer(int size, absl::FunctionRef<ncclResult_t(int)> post) {
  for (int peer = 0; peer < size; ++peer) {
    const ncclResult_t result = post(peer);
    if (result != ncclSuccess && result != ncclInProgress) return result;
  }
  return ncclSuccess;
}

class NcclCommunicator final : public Communicator {
 public:
  static absl::StatusOr<std::unique_ptr<Communicator>> Open(std::shared_ptr<Lane> lane,
                                                            const NcclId& id, int rank, int size) {
    GM_ASSIGN_OR_RETURN(ncclComm_t comm, lane->Open(id, rank, size));
    return std::make_unique<NcclCommunicator>(std::move(lane), comm, rank, size);
  }

  NcclCommunicator(std::shared_ptr<Lane> lane, ncclComm_t comm, int rank, int size)
      : lane_(std::move(lane)), comm_(comm), rank_(rank), size_(size) {}

  ~NcclCommunicator() override {
    if (is_closed_) return;
    lane_->AbortUnlessOk(absl::CancelledError("NCCL was aborted")).IgnoreError();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  const Traffic& traffic() const override { return lane_->traffic(); }

  // Not ncclCommSplit: on a non-blocking communicator, nothing tells when it has set its result.
  absl::StatusOr<std::unique_ptr<Communicator>> Split(int group) override {
    GM_ASSIGN_OR_RETURN(const std::vector<int> groups, GatherOnHost(group));
    const auto leader = std::ranges::find(groups, group) - groups.begin();
    NcclId id = {};
    if (leader == rank_) {
      GM_ASSIGN_OR_RETURN(id, NewNcclId());
    }
    GM_ASSIGN_OR_RETURN(const std::vector<NcclId> ids, GatherOnHost(id));
    return Open(lane_, ids[leader], std::count(groups.begin(), groups.begin() + rank_, group),
                std::ranges::count(groups, group));
  }

  absl::Status AllReduce(Stream stream, void* data, int64_t count, Type type,
                         Reduction reduction) override {
    GM_RETURN_IF_ERROR(StartAllReduce(stream, data, count, type, reduction));
    return lane_->Join(stream);
  }

  absl::Status StartSum(Stream stream, void* data, int64_t count, Type type,
                        bool scattered) override {
    if (!scattered) return StartAllReduce(stream, data, count, type, Reduction::kSum);
    const std::vector<Range> shares = EvenShares(count, size_);
    return StartReduceScatter(stream, data, shares,
                              static_cast<char*>(data) + shares[rank_].begin * BytesOf(type), type);
  }

  absl::Status StartGather(Stream stream, void* data, std::span<const Range> shares) override {
    return StartAllGather(stream, static_cast<char*>(data) + shares[rank_].begin, data, shares);
  }

  absl::Status FinishStarted(Stream stream) override { return lane_->Join(stream); }

  absl::Status ReduceScatter(Stream stream, const void* send, std::span<const Range> shares,
                             void* receive, Type type) override {
    GM_RETURN_IF_ERROR(StartReduceScatter(stream, send, shares, receive, type));
    return lane_->Join(stream);
  }

  absl::Status AllGather(Stream stream, const void* send, void* receive,
                         std::span<const Range> shares) override {
    GM_RETURN_IF_ERROR(StartAllGather(stream, send, receive, shares));
    return lane_->Join(stream);
  }

  absl::Status AllToAll(Stream stream, const void* send, std::span<const Range> to, void* receive,
                        std::span<const Range> from) override {
    GM_RETURN_IF_ERROR(StartAllToAll(stream, send, to, receive, from));
    return lane_->Join(stream);
  }

  absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> is_done) override {
    return lane_->Await(is_done);
  }

  absl::Status Close() override {
    is_closed_ = true;
    return lane_->Close(comm_);
  }

 private:
  absl::Status StartAllReduce(Stream stream, void* data, int64_t count, Type type,
                              Reduction reduction) {
    lane_->traffic().bytes_sent += 2 * count * BytesOf(type) * (size_ - 1) / size_;
    return lane_->Run(comm_, stream, [&] {
      return ncclAllReduce(data, data, count, ToNccl(type),
                           reduction == Reduction::kSum ? ncclSum : ncclMax, comm_,
                           lane_->stream());
    });
  }

  absl::Status StartAllGather(Stream stream, const void* send, void* receive,
                              std::span<const Range> shares) {
    if (!AreEqualAndConsecutive(shares)) {
      return StartAllToAll(stream, send, std::vector(size_, Range{0, shares[rank_].size()}),
                           receive, shares);
    }
    lane_->traffic().bytes_sent += (size_ - 1) * shares[0].size();
    return lane_->Run(comm_, stream, [&] {
      return ncclAllGather(send, static_cast<char*>(receive) + shares[0].begin, shares[0].size(),
                           ncclUint8, comm_, lane_->stream());
    });
  }

  absl::Status StartAllToAll(Stream stream, const void* send, std::span<const Range> to,
                             void* receive, std::span<const Range> from) {
    // Empty transfers too are posted, on both sides.
    const auto post = [&](int peer) {
      const char* source = static_cast<const char*>(send) + to[peer].begin;
      char* target = static_cast<char*>(receive) + from[peer].begin;
      if (peer == rank_ && source == target) return ncclSuccess;
      if (peer != rank_) lane_->traffic().bytes_sent += to[peer].size();
      const ncclResult_t sent =
          ncclSend(source, to[peer].size(), ncclUint8, peer, comm_, lane_->stream());
      if (sent != ncclSuccess && sent != ncclInProgress) return sent;
      return ncclRecv(target, from[peer].size(), ncclUint8, peer, comm_, lane_->stream());
    };
    return lane_->Run(comm_, stream, [&] { return ForEachPeer(size_, post); });
  }

  absl::Status StartReduceScatter(Stream stream, const void* send, std::span<const Range> shares,
                                  void* receive, Type type) {
    const auto share = [&](int peer) {
      return static_cast<const char*>(send) + shares[peer].begin * BytesOf(type);
    };
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) lane_->traffic().bytes_sent += shares[peer].size() * BytesOf(type);
    }
    return lane_->Run(comm_, stream, [&] {
      if (AreEqualAndConsecutive(shares)) {
        return ncclReduceScatter(share(0), receive, shares[0].size(), ToNccl(type), ncclSum, comm_,
                                 lane_->stream());
      }
      // Unlike sends and receives, these need no room for every rank's terms.
      return ForEachPeer(size_, [&](int peer) {
        return ncclReduce(share(peer), receive, shares[peer].size(), ToNccl(type), ncclSum, peer,
                          comm_, lane_->stream());
      });
    });
  }

  template <typename T>
  absl::StatusOr<std::vector<T>> GatherOnHost(const T& own) {
    std::vector<T> all(size_, own);
    const int64_t bytes = size_ * sizeof(T);
    void* buffer = nullptr;
    GM_RETURN_IF_ERROR(CheckCuda(cudaMalloc(&buffer, bytes), "cudaMalloc"));
    const absl::Cleanup free_buffer = [buffer] { cudaFree(buffer); };
    // A copy to or from pageable memory may block, so it starts only on an idle stream.
    const auto copy = [&](void* to, const void* from, cudaMemcpyKind kind) {
      GM_RETURN_IF_ERROR(lane_->AwaitIdle());
      GM_RETURN_IF_ERROR(
          CheckCuda(cudaMemcpyAsync(to, from, bytes, kind, lane_->stream()), "cudaMemcpyAsync"));
      return lane_->AwaitIdle();
    };
    GM_RETURN_IF_ERROR(copy(buffer, all.data(), cudaMemcpyHostToDevice));
    GM_RETURN_IF_ERROR(lane_->Run(comm_, {lane_->stream()}, [&] {
      return ncclAllGather(static_cast<T*>(buffer) + rank_, buffer, sizeof(T), ncclUint8, comm_,
                           lane_->stream());
    }));
    GM_RETURN_IF_ERROR(copy(all.data(), buffer, cudaMemcpyDeviceToHost));
    return all;
  }

  const std::shared_ptr<Lane> lane_;
  ncclComm_t comm_;
  const int rank_;
  const int size_;
  bool is_closed_ = false;
};

}  // namespace

absl::StatusOr<NcclId> NewNcclId() {
  ncclUniqueId unique_id;
  if (const ncclResult_t result = ncclGetUniqueId(&unique_id); result != ncclSuccess) {
    return absl::UnavailableError(absl::StrCat("NCCL could not start: ", ncclGetErrorString(result),
                                               ". ", ncclGetLastError(nullptr)));
  }
  NcclId id;
  std::memcpy(id.data(), &unique_id, sizeof id);
  return id;
}

absl::StatusOr<std::unique_ptr<Communicator>> StartNccl(const NcclId& id, int rank, int size,
                                                        absl::Duration patience) {
  // Within an NVSwitch, NCCL 2.26 and later can put the shares of a gather in the order of the GPUs
  // instead of that of the ranks.
  setenv("NCCL_NVLS_ENABLE", "0", /*replace=*/0);
  GM_ASSIGN_OR_RETURN(std::shared_ptr<Lane> lane, Lane::Create(patience));
  return NcclCommunicator::Open(std::move(lane), id, rank, size);
}

absl::StatusOr<std::unique_ptr<Communicator>> StartNccl(Communicator& hosts,
                                                        absl::Duration patience) {
  NcclId id = {};
  if (hosts.rank() == 0) {
    GM_ASSIGN_OR_RETURN(id, NewNcclId());
  }
  std::vector<Range> only_from_first(hosts.size());
  only_from_first[0] = {0, sizeof id};
  GM_RETURN_IF_ERROR(hosts.AllGather({}, id.data(), id.data(), only_from_first));
  return StartNccl(id, hosts.rank(), hosts.size(), patience);
}

}  // namespace gradmesh::comm

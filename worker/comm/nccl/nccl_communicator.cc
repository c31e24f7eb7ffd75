#include "worker/comm/nccl/nccl_communicator.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "worker/comm/nccl/nccl_stream.h"

namespace gradmesh::comm {
namespace {

// The rules for calls and the lines of the log that gradmesh relies on are those of this release.
constexpr int kOldestNccl = 22800;

std::string FormatNcclVersion(int code) {
  return absl::StrCat(code / 10000, ".", code / 100 % 100, ".", code % 100);
}

// Returns the version of the library that was loaded, which may differ from that of the header.
int NcclVersion() {
  int code = 0;
  ncclGetVersion(&code);  // It fails only for a null pointer.
  return code;
}

// NCCL compares versions too, but only after a bootstrap whose messages differ between releases.
absl::Status CheckSameNccl(Communicator& hosts) {
  std::vector<int> versions(hosts.size(), NcclVersion());
  GM_RETURN_IF_ERROR(hosts.AllGather({}, &versions[hosts.rank()], versions.data(),
                                     EvenShares(hosts.size() * sizeof(int), hosts.size())));
  const auto odd = std::ranges::find_if(versions, [&](int each) { return each != versions[0]; });
  if (odd == versions.end()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "rank 0 has NCCL ", FormatNcclVersion(versions[0]), ", but rank ", odd - versions.begin(),
      " has ", FormatNcclVersion(*odd), "; install the same version on all hosts"));
}

ncclDataType_t ToNccl(Type type) {
  return type == Type::kFloat32 ? ncclFloat32 : type == Type::kFloat64 ? ncclFloat64 : ncclInt64;
}

// NCCL's own reduce-scatter and all-gather take only such shares.
bool AreEqualAndConsecutive(std::span<const Range> shares) {
  return std::ranges::adjacent_find(shares, [](Range a, Range b) {
           return a.end != b.begin || a.size() != b.size();
         }) == shares.end();
}

// Calls post(peer) for each of `size` peers, up to the first error.
ncclResult_t ForEachPeer(int size, absl::FunctionRef<ncclResult_t(int)> post) {
  for (int peer = 0; peer < size; ++peer) {
    if (const ncclResult_t result = post(peer); result != ncclSuccess) return result;
  }
  return ncclSuccess;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<NcclStream> nccl, ncclComm_t comm, int rank, int size)
      : nccl_(std::move(nccl)), comm_(comm), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  const Traffic& traffic() const override { return nccl_->traffic(); }

  absl::StatusOr<std::unique_ptr<Communicator>> Split(int group) override {
    GM_ASSIGN_OR_RETURN(ncclComm_t part, nccl_->Split(comm_, group));
    int rank = 0;
    int size = 0;
    GM_RETURN_IF_ERROR(nccl_->Call([&] { return ncclCommUserRank(part, &rank); }));
    GM_RETURN_IF_ERROR(nccl_->Call([&] { return ncclCommCount(part, &size); }));
    return std::make_unique<NcclCommunicator>(nccl_, part, rank, size);
  }

  absl::Status AllReduce(Stream stream, void* data, int64_t count, Type type,
                         Reduction reduction) override {
    GM_RETURN_IF_ERROR(StartAllReduce(stream, data, count, type, reduction));
    return nccl_->Join(stream);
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

  absl::Status FinishStarted(Stream stream) override { return nccl_->Join(stream); }

  absl::Status ReduceScatter(Stream stream, const void* send, std::span<const Range> shares,
                             void* receive, Type type) override {
    GM_RETURN_IF_ERROR(StartReduceScatter(stream, send, shares, receive, type));
    return nccl_->Join(stream);
  }

  absl::Status AllGather(Stream stream, const void* send, void* receive,
                         std::span<const Range> shares) override {
    GM_RETURN_IF_ERROR(StartAllGather(stream, send, receive, shares));
    return nccl_->Join(stream);
  }

  absl::Status AllToAll(Stream stream, const void* send, std::span<const Range> to, void* receive,
                        std::span<const Range> from) override {
    GM_RETURN_IF_ERROR(StartAllToAll(stream, send, to, receive, from));
    return nccl_->Join(stream);
  }

  absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> is_done) override {
    return nccl_->Await(is_done);
  }

  absl::Status Close() override { return nccl_->Close(comm_); }

 private:
  absl::Status StartAllReduce(Stream stream, void* data, int64_t count, Type type,
                              Reduction reduction) {
    nccl_->traffic().bytes_sent += 2 * count * BytesOf(type) * (size_ - 1) / size_;
    return nccl_->Run(stream, [&] {
      return ncclAllReduce(data, data, count, ToNccl(type),
                           reduction == Reduction::kSum ? ncclSum : ncclMax, comm_,
                           nccl_->stream());
    });
  }

  absl::Status StartAllGather(Stream stream, const void* send, void* receive,
                              std::span<const Range> shares) {
    const auto share = [&](int peer) { return static_cast<char*>(receive) + shares[peer].begin; };
    nccl_->traffic().bytes_sent += (size_ - 1) * shares[rank_].size();
    return nccl_->Run(stream, [&] {
      if (AreEqualAndConsecutive(shares)) {
        return ncclAllGather(send, share(0), shares[0].size(), ncclUint8, comm_, nccl_->stream());
      }
      // A broadcast follows NCCL's ring, so a share enters each host once. Sends would carry it
      // there once for each of the host's GPUs.
      return ForEachPeer(size_, [&](int root) {
        return ncclBroadcast(root == rank_ ? send : share(root), share(root), shares[root].size(),
                             ncclUint8, root, comm_, nccl_->stream());
      });
    });
  }

  absl::Status StartAllToAll(Stream stream, const void* send, std::span<const Range> to,
                             void* receive, std::span<const Range> from) {
    // Empty transfers too are posted, on both sides.
    const auto post = [&](int peer) {
      const char* source = static_cast<const char*>(send) + to[peer].begin;
      char* target = static_cast<char*>(receive) + from[peer].begin;
      if (peer == rank_ && source == target) return ncclSuccess;
      if (peer != rank_) nccl_->traffic().bytes_sent += to[peer].size();
      const ncclResult_t sent =
          ncclSend(source, to[peer].size(), ncclUint8, peer, comm_, nccl_->stream());
      if (sent != ncclSuccess) return sent;
      return ncclRecv(target, from[peer].size(), ncclUint8, peer, comm_, nccl_->stream());
    };
    return nccl_->Run(stream, [&] { return ForEachPeer(size_, post); });
  }

  absl::Status StartReduceScatter(Stream stream, const void* send, std::span<const Range> shares,
                                  void* receive, Type type) {
    const auto share = [&](int peer) {
      return static_cast<const char*>(send) + shares[peer].begin * BytesOf(type);
    };
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) nccl_->traffic().bytes_sent += shares[peer].size() * BytesOf(type);
    }
    return nccl_->Run(stream, [&] {
      if (AreEqualAndConsecutive(shares)) {
        return ncclReduceScatter(share(0), receive, shares[0].size(), ToNccl(type), ncclSum, comm_,
                                 nccl_->stream());
      }
      // Unlike sends and receives, one reduction for each peer needs no buffer for every rank's
      // terms.
      return ForEachPeer(size_, [&](int peer) {
        return ncclReduce(share(peer), receive, shares[peer].size(), ToNccl(type), ncclSum, peer,
                          comm_, nccl_->stream());
      });
    });
  }

  const std::shared_ptr<NcclStream> nccl_;
  ncclComm_t comm_;
  const int rank_;
  const int size_;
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
                                                        absl::Duration timeout) {
  if (NcclVersion() < kOldestNccl) {
    return absl::FailedPreconditionError(
        absl::StrCat("this host has NCCL ", FormatNcclVersion(NcclVersion()),
                     ", and gradmesh needs ", FormatNcclVersion(kOldestNccl), " or later"));
  }
  // Within an NVSwitch, NCCL 2.26 and later can put the shares of a gather in the order of the GPUs
  // instead of that of the ranks.
  setenv("NCCL_NVLS_ENABLE", "0", /*replace=*/0);
  // From 2.29, NCCL would fuse a group of broadcasts into a kernel that the GPU tests, on 2.28,
  // never run.
  setenv("NCCL_ALLGATHERV_ENABLE", "0", /*replace=*/0);
  // NCCL's diagnostic service would answer any user of the host on a fixed port.
  setenv("NCCL_RAS_ENABLE", "0", /*replace=*/0);
  // NCCL_COMM_BLOCKING overrides what a program asks for, and NcclStream needs calls that block.
  setenv("NCCL_COMM_BLOCKING", "1", /*replace=*/1);
  GM_ASSIGN_OR_RETURN(std::shared_ptr<NcclStream> nccl, NcclStream::Create(timeout));
  GM_ASSIGN_OR_RETURN(ncclComm_t comm, nccl->Open(id, rank, size));
  return std::make_unique<NcclCommunicator>(std::move(nccl), comm, rank, size);
}

absl::StatusOr<std::unique_ptr<Communicator>> StartNccl(Communicator& hosts,
                                                        absl::Duration timeout) {
  GM_RETURN_IF_ERROR(CheckSameNccl(hosts));
  NcclId id = {};
  if (hosts.rank() == 0) {
    GM_ASSIGN_OR_RETURN(id, NewNcclId());
  }
  std::vector<Range> only_from_first(hosts.size());
  only_from_first[0] = {0, sizeof id};
  GM_RETURN_IF_ERROR(hosts.AllGather({}, id.data(), id.data(), only_from_first));
  return StartNccl(id, hosts.rank(), hosts.size(), timeout);
}

}  // namespace gradmesh::comm

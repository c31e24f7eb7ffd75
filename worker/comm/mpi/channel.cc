#include "worker/comm/mpi/channel.h"

#include <algorithm>
#include <array>
#include <cstring>

#include <numeric>
#include "common/base/status.h"
#include "worker/comm/comm_progress.h"
#include "worker/comm/mpi/polling_pace.h"

namespace gradmesh::comm {
namespace {

// Messages are small enough that one ends every few seconds even on a slow network, which shows
// that the rank is not hung.
constexpr int64_t kLargestMessage = 16 << 20;
// Up to this size, one round in which every rank sums everything is faster than a reduce-scatter
// and an all-gather.
constexpr int64_t kOneRoundBytes = 32 << 10;
// Reductions go piece by piece, so that their terms stay in the cache and take little memory.
constexpr int64_t kPieceBytes = 512 << 10;

// Up to this size, the few steps of a tree are faster than the many of a ring.
constexpr int64_t kMostTreeBytes = 64 << 10;

template <typename T>
void CombineAs(char* result, const char* terms, int64_t bytes, Reduction reduction) {
  T* const out = reinterpret_cast<T*>(result);
  const T* const term = reinterpret_cast<const T*>(terms);
  const auto count = static_cast<int64_t>(bytes / sizeof(T));
  if (reduction == Reduction::kSum) {
    for (int64_t i = 0; i < count; ++i) out[i] += term[i];
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = std::max(out[i], term[i]);
  }
}

void Combine(char* result, const char* terms, int64_t bytes, Type type, Reduction reduction) {
  const auto combine = type == Type::kFloat32   ? CombineAs<float>
                       : type == Type::kFloat64 ? CombineAs<double>
                                                : CombineAs<int64_t>;
  combine(result, terms, bytes, reduction);
}

Range InBytes(Range elements, Type type) {
  return {elements.begin * BytesOf(type), elements.end * BytesOf(type)};
}

}  // namespace

absl::Status CheckMpi(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return absl::AbortedError(absl::StrCat(call, " failed: ", text.data()));
}

Channel::Channel(MPI_Comm comm, std::shared_ptr<Traffic> traffic)
    : comm_(comm), traffic_(std::move(traffic)) {
  MPI_Comm_rank(comm, &rank_);
  MPI_Comm_size(comm, &size_);
  std::array<MPI_Group, 2> groups = {};
  MPI_Comm_group(comm, &groups[0]);
  MPI_Comm_group(MPI_COMM_WORLD, &groups[1]);
  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  world_ranks_.resize(size_);
  MPI_Group_translate_ranks(groups[0], size_, ranks.data(), groups[1], world_ranks_.data());
  for (MPI_Group& group : groups) MPI_Group_free(&group);
}

absl::Status Channel::AllToAll(const void* send, std::span<const Range> to, void* receive,
                               std::span<const Range> from) {
  const auto* source = static_cast<const char*>(send);
  auto* target = static_cast<char*>(receive);
  // Each rank starts with another peer, so that they do not all call on rank 0 at once.
  for (int distance = 1; distance < size_; ++distance) {
    GM_RETURN_IF_ERROR(StartReceiving(Peer(-distance), target, from[Peer(-distance)]));
    GM_RETURN_IF_ERROR(StartSending(Peer(distance), source, to[Peer(distance)]));
  }
  if (to[rank_].size() > 0 && target + from[rank_].begin != source + to[rank_].begin) {
    std::memcpy(target + from[rank_].begin, source + to[rank_].begin, to[rank_].size());
  }
  return AwaitRequests();
}

absl::Status Channel::StartSending(int peer, const char* data, Range bytes) {
  traffic_->bytes_sent += bytes.size();
  return Start(peer, bytes, [&](int64_t at, int count, MPI_Request* request) {
    return MPI_Isend(data + at, count, MPI_BYTE, peer, 0, comm_, request);
  });
}

absl::Status Channel::StartReceiving(int peer, char* data, Range bytes) {
  return Start(peer, bytes, [&](int64_t at, int count, MPI_Request* request) {
    return MPI_Irecv(data + at, count, MPI_BYTE, peer, 0, comm_, request);
  });
}

absl::Status Channel::Start(int peer, Range bytes,
                            absl::FunctionRef<int(int64_t, int, MPI_Request*)> start) {
  for (int64_t at = bytes.begin; at < bytes.end; at += kLargestMessage) {
    const auto count = static_cast<int>(std::min(kLargestMessage, bytes.end - at));
    GM_RETURN_IF_ERROR(CheckMpi(start(at, count, &requests_.emplace_back()), "an MPI transfer"));
    peers_.push_back(peer);
  }
  return absl::OkStatus();
}

absl::Status Channel::AwaitRequests() {
  ended_.resize(requests_.size());
  PollingPace pace;
  for (size_t first = 0; first < requests_.size(); ++first) {
    CommProgress::Get().SetAwaitedRank(world_ranks_[peers_[first]]);
    while (requests_[first] != MPI_REQUEST_NULL) {
      int count = 0;
      GM_RETURN_IF_ERROR(
          CheckMpi(MPI_Testsome(static_cast<int>(requests_.size() - first), &requests_[first],
                                &count, ended_.data(), MPI_STATUSES_IGNORE),
                   "MPI_Testsome"));
      CommProgress::Get().AddTransfers(count);
      if (count == 0) pace.Pause();
    }
  }
  requests_.clear();
  peers_.clear();
  return absl::OkStatus();
}

absl::Status Channel::PassOn(const char* send, Range to, char* receive, Range from) {
  GM_RETURN_IF_ERROR(StartReceiving(Peer(-1), receive, from));
  GM_RETURN_IF_ERROR(StartSending(Peer(1), send, to));
  return AwaitRequests();
}

absl::Status Channel::ReduceScatter(const void* send, std::span<const Range> shares, void* receive,
                                    Type type, Reduction reduction) {
  const int64_t piece = kPieceBytes / BytesOf(type);
  const int64_t longest = std::ranges::max(shares, {}, &Range::size).size();
  std::vector<Range> to(size_);
  for (int64_t done = 0; done < longest; done += piece) {
    for (int peer = 0; peer < size_; ++peer) {
      const Range share = shares[peer];
      to[peer] = InBytes({std::min(share.begin + done, share.end),
                          std::min(share.begin + done + piece, share.end)},
                         type);
    }
    const auto* const terms = static_cast<const char*>(send);
    GM_RETURN_IF_ERROR(size_ > kMostDirectRanks ? ReduceAlongRing(terms, to, type, reduction)
                                                : ReduceDirectly(terms, to, type, reduction));
    if (to[rank_].size() == 0) continue;
    std::memcpy(static_cast<char*>(receive) + done * BytesOf(type), terms_.data(),
                to[rank_].size());
  }
  return absl::OkStatus();
}

absl::Status Channel::ReduceDirectly(const char* send, std::span<const Range> to, Type type,
                                     Reduction reduction) {
  const int64_t bytes = to[rank_].size();
  std::vector<Range> from(size_);
  for (int peer = 0; peer < size_; ++peer) from[peer] = {peer * bytes, (peer + 1) * bytes};
  terms_.resize(std::max<size_t>(terms_.size(), size_ * bytes));
  GM_RETURN_IF_ERROR(AllToAll(send, to, terms_.data(), from));
  for (int peer = 1; peer < size_; ++peer) {
    Combine(terms_.data(), terms_.data() + from[peer].begin, bytes, type, reduction);
  }
  return absl::OkStatus();
}

// Each share starts at the rank after its owner, and gains each rank's terms on its way around.
absl::Status Channel::ReduceAlongRing(const char* send, std::span<const Range> to, Type type,
                                      Reduction reduction) {
  terms_.resize(std::max<size_t>(terms_.size(), 2 * kPieceBytes));
  const char* outgoing = send + to[Peer(-1)].begin;
  for (int step = 1; step < size_; ++step) {
    // The two halves of `terms_` take turns, so that the last step fills the first.
    char* const sums = terms_.data() + (size_ - 1 - step) % 2 * kPieceBytes;
    const Range arriving = to[Peer(-step - 1)];
    GM_RETURN_IF_ERROR(PassOn(outgoing, {0, to[Peer(-step)].size()}, sums, {0, arriving.size()}));
    Combine(sums, send + arriving.begin, arriving.size(), type, reduction);
    outgoing = sums;
  }
  return absl::OkStatus();
}

// Rank 0 is the root. A rank's parent is its number without the lowest bit that is set.
absl::Status Channel::ReduceInTree(char* data, int64_t bytes, Type type, Reduction reduction) {
  terms_.resize(std::max<size_t>(terms_.size(), bytes));
  int distance = 1;
  for (; distance < size_ && rank_ % (2 * distance) == 0; distance *= 2) {
    if (rank_ + distance >= size_) continue;
    GM_RETURN_IF_ERROR(StartReceiving(rank_ + distance, terms_.data(), {0, bytes}));
    GM_RETURN_IF_ERROR(AwaitRequests());
    Combine(data, terms_.data(), bytes, type, reduction);
  }
  if (rank_ > 0) {
    GM_RETURN_IF_ERROR(StartSending(rank_ - distance, data, {0, bytes}));
    GM_RETURN_IF_ERROR(AwaitRequests());
    GM_RETURN_IF_ERROR(StartReceiving(rank_ - distance, data, {0, bytes}));
    GM_RETURN_IF_ERROR(AwaitRequests());
  }
  for (distance /= 2; distance > 0; distance /= 2) {
    if (rank_ + distance < size_) {
      GM_RETURN_IF_ERROR(StartSending(rank_ + distance, data, {0, bytes}));
    }
  }
  return AwaitRequests();
}

absl::Status Channel::AllReduce(void* data, int64_t count, Type type, Reduction reduction) {
  if (size_ == 1) return absl::OkStatus();
  auto* const bytes = static_cast<char*>(data);
  const bool is_direct = size_ <= kMostDirectRanks;
  std::vector<Range> shares(size_, Range{0, count});
  if (is_direct && count * BytesOf(type) * size_ <= kOneRoundBytes) {
    return ReduceScatter(data, shares, data, type, reduction);
  }
  if (!is_direct && count * BytesOf(type) <= kMostTreeBytes) {
    return ReduceInTree(bytes, count * BytesOf(type), type, reduction);
  }
  GM_RETURN_IF_ERROR(ReduceEvenShares(data, count, type, reduction));
  for (int peer = 0; peer < size_; ++peer) {
    shares[peer] = InBytes(EvenShare(count, size_, peer), type);
  }
  if (is_direct) return AllToAll(data, std::vector<Range>(size_, shares[rank_]), data, shares);
  for (int step = 0; step + 1 < size_; ++step) {
    GM_RETURN_IF_ERROR(PassOn(bytes, shares[Peer(-step)], bytes, shares[Peer(-step - 1)]));
  }
  return absl::OkStatus();
}

absl::Status Channel::ReduceEvenShares(void* data, int64_t count, Type type, Reduction reduction) {
  const std::vector<Range> shares = EvenShares(count, size_);
  return ReduceScatter(data, shares, static_cast<char*>(data) + InBytes(shares[rank_], type).begin,
                       type, reduction);
}

}  // namespace gradmesh::comm

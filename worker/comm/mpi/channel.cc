#include "worker/comm/mpi/channel.h"

#include <algorithm>
#include <array>
#include <cstring>

#include <numeric>
#include "common/base/status.h"
#include "worker/comm/comm_progress.h"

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

template <typename T>
void Reduce(const char* terms, int term_count, int64_t count, Reduction reduction, char* result) {
  const T* term = reinterpret_cast<const T*>(terms);
  T* out = reinterpret_cast<T*>(result);
  std::copy_n(term, count, out);
  for (int t = 1; t < term_count; ++t) {
    term += count;
    if (reduction == Reduction::kSum) {
      for (int64_t i = 0; i < count; ++i) out[i] += term[i];
    } else {
      for (int64_t i = 0; i < count; ++i) out[i] = std::max(out[i], term[i]);
    }
  }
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
  const auto post = [&](int peer, Range bytes, auto start) {
    for (int64_t at = bytes.begin; at < bytes.end; at += kLargestMessage) {
      const auto count = static_cast<int>(std::min(kLargestMessage, bytes.end - at));
      GM_RETURN_IF_ERROR(CheckMpi(start(at, count, &requests_.emplace_back()), "an MPI transfer"));
      peers_.push_back(peer);
    }
    return absl::OkStatus();
  };

  requests_.clear();
  peers_.clear();
  // Each rank starts with another peer, so that they do not all call on rank 0 at once.
  for (int distance = 1; distance < size_; ++distance) {
    const int sender = (rank_ + size_ - distance) % size_;
    const int receiver = (rank_ + distance) % size_;
    GM_RETURN_IF_ERROR(post(sender, from[sender], [&](int64_t at, int count, MPI_Request* request) {
      return MPI_Irecv(target + at, count, MPI_BYTE, sender, 0, comm_, request);
    }));
    GM_RETURN_IF_ERROR(
        post(receiver, to[receiver], [&](int64_t at, int count, MPI_Request* request) {
          return MPI_Isend(source + at, count, MPI_BYTE, receiver, 0, comm_, request);
        }));
    traffic_->bytes_sent += to[receiver].size();
  }
  if (to[rank_].size() > 0 && target + from[rank_].begin != source + to[rank_].begin) {
    std::memcpy(target + from[rank_].begin, source + to[rank_].begin, to[rank_].size());
  }
  return AwaitRequests();
}

absl::Status Channel::AwaitRequests() {
  ended_.resize(requests_.size());
  for (size_t first = 0; first < requests_.size(); ++first) {
    CommProgress::Get().SetAwaitedRank(world_ranks_[peers_[first]]);
    while (requests_[first] != MPI_REQUEST_NULL) {
      int count = 0;
      GM_RETURN_IF_ERROR(
          CheckMpi(MPI_Waitsome(static_cast<int>(requests_.size() - first), &requests_[first],
                                &count, ended_.data(), MPI_STATUSES_IGNORE),
                   "MPI_Waitsome"));
      CommProgress::Get().AddTransfers(count);
    }
  }
  return absl::OkStatus();
}

absl::Status Channel::ReduceScatter(const void* send, std::span<const Range> shares, void* receive,
                                    Type type, Reduction reduction) {
  const auto reduce = type == Type::kFloat32   ? Reduce<float>
                      : type == Type::kFloat64 ? Reduce<double>
                                               : Reduce<int64_t>;
  const int64_t piece = kPieceBytes / BytesOf(type);
  const int64_t longest = std::ranges::max(shares, {}, &Range::size).size();
  std::vector<Range> to(size_);
  std::vector<Range> from(size_);
  for (int64_t done = 0; done < longest; done += piece) {
    for (int peer = 0; peer < size_; ++peer) {
      const Range share = shares[peer];
      to[peer] = InBytes({std::min(share.begin + done, share.end),
                          std::min(share.begin + done + piece, share.end)},
                         type);
    }
    const int64_t bytes = to[rank_].size();
    for (int peer = 0; peer < size_; ++peer) from[peer] = {peer * bytes, (peer + 1) * bytes};
    terms_.resize(std::max<size_t>(terms_.size(), size_ * bytes));
    GM_RETURN_IF_ERROR(AllToAll(send, to, terms_.data(), from));
    if (bytes == 0) continue;
    reduce(terms_.data(), size_, bytes / BytesOf(type), reduction,
           static_cast<char*>(receive) + done * BytesOf(type));
  }
  return absl::OkStatus();
}

absl::Status Channel::AllReduce(void* data, int64_t count, Type type, Reduction reduction) {
  if (size_ == 1) return absl::OkStatus();
  std::vector<Range> shares(size_, Range{0, count});
  if (count * BytesOf(type) * size_ <= kOneRoundBytes) {
    return ReduceScatter(data, shares, data, type, reduction);
  }
  GM_RETURN_IF_ERROR(ReduceEvenShares(data, count, type, reduction));
  for (int peer = 0; peer < size_; ++peer) {
    shares[peer] = InBytes(EvenShare(count, size_, peer), type);
  }
  return AllToAll(data, std::vector<Range>(size_, shares[rank_]), data, shares);
}

absl::Status Channel::ReduceEvenShares(void* data, int64_t count, Type type, Reduction reduction) {
  const std::vector<Range> shares = EvenShares(count, size_);
  return ReduceScatter(data, shares, static_cast<char*>(data) + InBytes(shares[rank_], type).begin,
                       type, reduction);
}

}  // namespace gradmesh::comm

#include "tests/doubles/nccl/transfer.h"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <deque>

#include "absl/strings/str_cat.h"

namespace gradmesh::doubles {
namespace {

// gradmesh's own messages have the tag 0.
constexpr int kTransferTag = 1;
constexpr int kGatherTag = 2;
constexpr int kFirstMeetingTag = 3;

struct Id {
  int host;
  int tag;
};

std::string Describe(const Members& members, const Operation& op) {
  const bool is_pairwise = op.kind >= Operation::kSend;
  return absl::StrCat("communicator ", members.name, ", kind ", std::min(op.kind, Operation::kSend),
                      ", count ", op.count, ", type ", op.type, ", reduction ", op.reduction,
                      ", root ", is_pairwise ? -1 : op.peer, ";");
}

bool SendsTo(const Operation& op, int rank, int peer) {
  if (op.kind == Operation::kBroadcast) return op.peer == rank;
  return op.kind != Operation::kReceive && (op.kind != Operation::kSend || op.peer == peer);
}

bool ReceivesFrom(const Operation& op, int peer) {
  if (op.kind == Operation::kBroadcast || op.kind == Operation::kReceive) return op.peer == peer;
  return op.kind != Operation::kSend;
}

// A send crosses the network for each receiver. A gather or a broadcast follows a ring, which
// enters each host once: here, at the host's first rank.
bool CrossesTheNetwork(const Members& members, const Operation& op, int sender) {
  const size_t host = members.hosts[members.rank];
  if (members.hosts[sender] == host) return false;
  if (op.kind == Operation::kReceive) return true;
  return (op.kind == Operation::kAllGather || op.kind == Operation::kBroadcast) &&
         std::ranges::find(members.hosts, host) - members.hosts.begin() == members.rank;
}

size_t HashOfHost() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), HOST_NAME_MAX);
  const char* const stated = std::getenv("NCCL_HOSTID");
  return std::hash<std::string_view>()(stated != nullptr ? stated : name.data());
}

template <typename T>
std::vector<T> GatherAmong(const Members& members, T own) {
  const int size = static_cast<int>(members.mpi_ranks.size());
  std::vector<T> all(size, own);
  for (int distance = 1; distance < size; ++distance) {
    const int to = (members.rank + distance) % size;
    const int from = (members.rank + size - distance) % size;
    MPI_Sendrecv(&own, sizeof own, MPI_BYTE, members.mpi_ranks[to], kGatherTag, &all[from],
                 sizeof own, MPI_BYTE, members.mpi_ranks[from], kGatherTag, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
  }
  return all;
}

std::string Receive(int mpi_rank) {
  MPI_Status status;
  MPI_Probe(mpi_rank, kTransferTag, MPI_COMM_WORLD, &status);
  int bytes = 0;
  MPI_Get_count(&status, MPI_BYTE, &bytes);
  std::string message(bytes, '\0');
  MPI_Recv(message.data(), bytes, MPI_BYTE, mpi_rank, kTransferTag, MPI_COMM_WORLD, &status);
  return message;
}

template <typename T>
void Combine(const Operation& op, const char* term, char* result) {
  for (size_t i = 0; i < op.count; ++i) {
    T value;
    std::memcpy(&value, term + i * sizeof(T), sizeof(T));
    T& sum = reinterpret_cast<T*>(result)[i];
    sum = op.reduction == ncclSum ? sum + value : std::max(sum, value);
  }
}

void Apply(const Operation& op, int rank, int sender, bool is_first, const char* data) {
  if (op.count == 0 || (op.kind == Operation::kReduce && op.peer != rank)) return;
  char* const result = static_cast<char*>(HostAddress(op.receive));
  if (op.kind == Operation::kAllGather) {
    std::memcpy(result + sender * op.bytes(), data, op.bytes());
  } else if (is_first) {
    std::memcpy(result, data, op.bytes());
  } else {
    (op.type == ncclFloat32   ? Combine<float>
     : op.type == ncclFloat64 ? Combine<double>
                              : Combine<int64_t>)(op, data, result);
  }
}

}  // namespace

int64_t Operation::bytes() const {
  return static_cast<int64_t>(count) * (type == ncclUint8 ? 1 : type == ncclFloat32 ? 4 : 8);
}

bool Operation::HasLegalBuffers(int rank, int size) const {
  if (kind >= kSend || ((kind == kReduce || kind == kBroadcast) && peer != rank)) return true;
  const int64_t distance = static_cast<const char*>(receive) - static_cast<const char*>(send);
  const int64_t in_place = kind == kReduceScatter ? rank : kind == kAllGather ? -rank : 0;
  return distance == in_place * bytes() ||
         distance >= bytes() * (kind == kReduceScatter ? size : 1) ||
         -distance >= bytes() * (kind == kAllGather ? size : 1);
}

ncclUniqueId Members::NewId() {
  static int made = 0;
  Id id = {.tag = kFirstMeetingTag + made++};
  MPI_Comm_rank(MPI_COMM_WORLD, &id.host);
  ncclUniqueId unique_id = {};
  std::memcpy(&unique_id, &id, sizeof id);
  return unique_id;
}

Members Members::Meet(const ncclUniqueId& unique_id, int rank, int size) {
  Id id = {};
  std::memcpy(&id, &unique_id, sizeof id);
  Members members = {absl::StrCat(id.host, "/", id.tag), rank, std::vector<int>(size)};
  int self = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &self);
  MPI_Status status;
  if (self != id.host) {
    MPI_Send(&rank, 1, MPI_INT, id.host, id.tag, MPI_COMM_WORLD);
    MPI_Recv(members.mpi_ranks.data(), size, MPI_INT, id.host, id.tag, MPI_COMM_WORLD, &status);
  } else {
    members.mpi_ranks[rank] = self;
    for (int arrived = 1, other = 0; arrived < size; ++arrived) {
      MPI_Recv(&other, 1, MPI_INT, MPI_ANY_SOURCE, id.tag, MPI_COMM_WORLD, &status);
      members.mpi_ranks.at(other) = status.MPI_SOURCE;
    }
    for (const int other : members.mpi_ranks) {
      if (other != self) {
        MPI_Send(members.mpi_ranks.data(), size, MPI_INT, other, id.tag, MPI_COMM_WORLD);
      }
    }
  }
  members.hosts = GatherAmong(members, HashOfHost());
  return members;
}

Members Members::Split(int number, int color) const {
  const std::vector<int> colors = GatherAmong(*this, color);
  Members part = {absl::StrCat(name, "/", number, ":", color)};
  for (int peer = 0; peer < std::ssize(colors); ++peer) {
    if (colors[peer] != color) continue;
    if (peer == rank) part.rank = static_cast<int>(part.mpi_ranks.size());
    part.mpi_ranks.push_back(mpi_ranks[peer]);
    part.hosts.push_back(hosts[peer]);
  }
  return part;
}

std::string Transfer(const Members& members, const std::vector<Operation>& group, Queue& writes) {
  const int size = static_cast<int>(members.mpi_ranks.size());
  std::deque<std::string> sent;
  std::vector<MPI_Request> requests;
  for (const Operation& op : group) {
    for (int peer = 0; peer < size; ++peer) {
      if (!SendsTo(op, members.rank, peer)) continue;
      std::string& message = sent.emplace_back(Describe(members, op));
      const int64_t offset = op.kind == Operation::kReduceScatter ? peer * op.bytes() : 0;
      if (op.count > 0) {
        message.append(static_cast<char*>(HostAddress(op.send)) + offset, op.bytes());
      }
      MPI_Isend(message.data(), static_cast<int>(message.size()), MPI_BYTE, members.mpi_ranks[peer],
                kTransferTag, MPI_COMM_WORLD, &requests.emplace_back());
    }
  }
  std::string disagreement;
  for (const Operation& op : group) {
    const std::string wanted = Describe(members, op);
    bool is_first = true;
    // The terms are added backwards, since NCCL does not add in the order of the ranks.
    for (int peer = size - 1; peer >= 0; --peer) {
      if (!ReceivesFrom(op, peer)) continue;
      const std::string message = Receive(members.mpi_ranks[peer]);
      if (CrossesTheNetwork(members, op, peer)) {
        NcclDouble::Get().bytes_from_other_hosts += op.bytes();
      }
      if (message.starts_with(wanted)) {
        writes.Add([=, rank = members.rank, first = std::exchange(is_first, false)] {
          Apply(op, rank, peer, first, message.data() + wanted.size());
        });
      } else {
        disagreement = absl::StrCat("the ranks disagree: this one has ", wanted, " rank ", peer,
                                    " has ", message.substr(0, message.find(';')));
      }
    }
  }
  if (!requests.empty()) {
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
  }
  return disagreement;
}

}  // namespace gradmesh::doubles

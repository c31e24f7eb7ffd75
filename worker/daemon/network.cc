#include "worker/daemon/network.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/system/rpc/endpoint.h"
#include "re2/re2.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kConnectTimeout = absl::Seconds(5);

std::string TextOf(const sockaddr* address) {
  std::array<char, INET_ADDRSTRLEN> text = {};
  inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, text.data(),
            text.size());
  return text.data();
}

struct ListedInterface {
  Interface interface;
  unsigned flags;
};

std::vector<ListedInterface> Ipv4Interfaces() {
  ifaddrs* all = nullptr;
  getifaddrs(&all);
  const absl::Cleanup free_all = [all] { freeifaddrs(all); };
  std::vector<ListedInterface> listed;
  for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    listed.push_back({{entry->ifa_name, TextOf(entry->ifa_addr)}, entry->ifa_flags});
  }
  return listed;
}

absl::StatusOr<Interface> FindInterface(const std::string& wanted) {
  std::vector<std::string> names;
  for (const auto& [interface, flags] : Ipv4Interfaces()) {
    names.push_back(interface.name);
    if (wanted != interface.name && wanted != interface.address) continue;
    return (flags & IFF_LOOPBACK) != 0 ? Interface() : interface;
  }
  return BadInput("this host has no IPv4 interface ", Quoted(wanted), "; ", Suggest(wanted, names));
}

// Returns the one interface by which other hosts can reach this one, or else nothing. With several,
// a guess could open the ranks to a public network.
Interface OnlyInterface() {
  static const LazyRE2 for_guests = {"(docker|br-|virbr|lxcbr|lxdbr|podman|cni).*"};
  std::vector<Interface> found;
  for (const auto& [interface, flags] : Ipv4Interfaces()) {
    if ((flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    if (!RE2::FullMatch(interface.name, *for_guests)) found.push_back(interface);
  }
  return found.size() == 1 ? found[0] : Interface();
}

}  // namespace

absl::StatusOr<Interface> ResolveInterface(const std::string& wanted) {
  GM_ASSIGN_OR_RETURN(Interface stated, FindInterface(wanted));
  // A secondary address may have a label, such as eth0:1.
  const std::string name = stated.name.substr(0, stated.name.find(':'));
  const std::string first = FindInterface(name).value_or(stated).address;
  if (first == stated.address) return stated;
  return BadInput("ranks cannot listen on ", stated.address,
                  ", since Open MPI uses the first address of ", name, ", which is ", first,
                  "; give --interface ", name, " if that will do, or else another interface");
}

Interface InterfaceTowards(const std::string& target) {
  if (IsLocalAddress(target)) return {};
  const addrinfo hints = {.ai_family = AF_INET, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  const size_t colon = target.rfind(':');
  if (colon == std::string::npos ||
      getaddrinfo(target.substr(0, colon).c_str(), &target[colon + 1], &hints, &found) != 0) {
    return {};
  }
  // Connecting a datagram socket picks a route, and sends nothing.
  const int probe = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  sockaddr own = {};
  socklen_t size = sizeof own;
  const bool is_routed = connect(probe, found->ai_addr, found->ai_addrlen) == 0 &&
                         getsockname(probe, &own, &size) == 0;
  close(probe);
  freeaddrinfo(found);
  if (!is_routed) return {};
  const std::string address = TextOf(&own);
  return address.starts_with("127.") ? OnlyInterface()
                                     : FindInterface(address).value_or(Interface());
}

PortProbe::PortProbe(const std::string& address, int port, absl::Time now)
    : socket_(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)), started_(now) {
  sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(port)};
  inet_pton(AF_INET, address.c_str(), &to.sin_addr);
  if (connect(socket_, reinterpret_cast<sockaddr*>(&to), sizeof to) != 0 && errno != EINPROGRESS) {
    error_ = errno;
  }
}

PortProbe::~PortProbe() { close(socket_); }

std::optional<absl::Status> PortProbe::Result(absl::Time now) const {
  int error = error_;
  if (pollfd watched = {.fd = socket_, .events = POLLOUT}; error == 0 && poll(&watched, 1, 0) > 0) {
    socklen_t size = sizeof error;
    getsockopt(socket_, SOL_SOCKET, SO_ERROR, &error, &size);
  } else if (error == 0) {
    if (now - started_ < kConnectTimeout) return std::nullopt;
    error = ETIMEDOUT;
  }
  return error == 0 ? absl::OkStatus() : absl::UnavailableError(std::strerror(error));
}

}  // namespace gradmesh::worker

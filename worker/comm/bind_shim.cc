// Open MPI's launcher and its TCP transport listen on all interfaces, and have no setting that
// prevents it. A worker preloads this library into them. It replaces the wildcard address in each
// call of bind with the address of one interface, and leaves every other address alone.

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "worker/comm/listen_interface.h"

namespace {

// Returns the interface's first IPv4 address, which is the one that Open MPI gives to its peers.
std::optional<in_addr> AllowedAddress() {
  const char* name = std::getenv(gradmesh::comm::kListenInterface);
  if (name == nullptr || std::strcmp(name, "lo") == 0) return in_addr{htonl(INADDR_LOOPBACK)};
  const unsigned index = if_nametoindex(name);
  ifaddrs* all = nullptr;
  if (index == 0 || getifaddrs(&all) != 0) return std::nullopt;
  std::optional<in_addr> found;
  for (const ifaddrs* entry = all; entry != nullptr && !found; entry = entry->ifa_next) {
    if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == AF_INET &&
        if_nametoindex(entry->ifa_name) == index) {
      found = reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr;
    }
  }
  freeifaddrs(all);
  return found;
}

int Bind(int socket, const void* address, socklen_t size) {
  return static_cast<int>(syscall(SYS_bind, socket, address, size));
}

int BindIpv4(int socket, sockaddr_in address) {
  if (address.sin_addr.s_addr == htonl(INADDR_ANY)) {
    const std::optional<in_addr> allowed = AllowedAddress();
    if (!allowed) {
      errno = EADDRNOTAVAIL;
      return -1;
    }
    address.sin_addr = *allowed;
  }
  return Bind(socket, &address, sizeof address);
}

// Workers reach each other over IPv4, so no other host needs an IPv6 port.
int BindIpv6(int socket, sockaddr_in6 address) {
  if (IN6_IS_ADDR_UNSPECIFIED(&address.sin6_addr)) address.sin6_addr = in6addr_loopback;
  return Bind(socket, &address, sizeof address);
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" int bind(int socket, const sockaddr* address, socklen_t size) noexcept {
  if (size >= sizeof(sockaddr_in) && address->sa_family == AF_INET) {
    return BindIpv4(socket, *reinterpret_cast<const sockaddr_in*>(address));
  }
  if (size >= sizeof(sockaddr_in6) && address->sa_family == AF_INET6) {
    return BindIpv6(socket, *reinterpret_cast<const sockaddr_in6*>(address));
  }
  return Bind(socket, address, size);
}

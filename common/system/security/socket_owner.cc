#include "common/system/security/socket_owner.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"

namespace gradmesh {
namespace {

constexpr char kCoordinatorUser[] = "GRADMESH_COORDINATOR_USER";
// Linux gives loopback this index in every network namespace.
constexpr uint32_t kLoopbackIndex = 1;

// One end of a TCP connection, in network byte order.
struct TcpEnd {
  bool operator==(const TcpEnd&) const = default;

  uint8_t family = AF_INET;
  std::array<uint32_t, 4> ip = {};
  uint16_t port = 0;
};

// An IPv6 socket shows an IPv4 address in its mapped form, and both forms must compare equal.
TcpEnd Ipv6End(const in6_addr& ip, uint16_t port) {
  if (IN6_IS_ADDR_V4MAPPED(&ip)) return {AF_INET, {ip.s6_addr32[3]}, port};
  return {AF_INET6, {ip.s6_addr32[0], ip.s6_addr32[1], ip.s6_addr32[2], ip.s6_addr32[3]}, port};
}

// Returns the ends that an address stands for: two for localhost, and none if it is malformed.
std::vector<TcpEnd> EndsOf(std::string_view address) {
  const size_t colon = address.rfind(':');
  uint32_t number = 0;
  if (colon == std::string_view::npos || !absl::SimpleAtoi(address.substr(colon + 1), &number) ||
      number > UINT16_MAX) {
    return {};
  }
  const uint16_t port = htons(number);
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.substr(0, colon), "["), "]"));
  if (host == "localhost") {
    return {TcpEnd{AF_INET, {htonl(INADDR_LOOPBACK)}, port}, Ipv6End(in6addr_loopback, port)};
  }
  if (in_addr ip = {}; inet_pton(AF_INET, host.c_str(), &ip) == 1) {
    return {TcpEnd{AF_INET, {ip.s_addr}, port}};
  }
  if (in6_addr ip = {}; inet_pton(AF_INET6, host.c_str(), &ip) == 1) return {Ipv6End(ip, port)};
  return {};
}

// Calls getsockname or getpeername. Returns nothing unless the descriptor is an IP socket's.
std::optional<TcpEnd> EndOf(int descriptor, int (*get_name)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage name = {};
  socklen_t size = sizeof name;
  if (get_name(descriptor, reinterpret_cast<sockaddr*>(&name), &size) != 0) return std::nullopt;
  if (name.ss_family == AF_INET) {
    sockaddr_in ipv4 = {};
    std::memcpy(&ipv4, &name, sizeof ipv4);
    return TcpEnd{AF_INET, {ipv4.sin_addr.s_addr}, ipv4.sin_port};
  }
  if (name.ss_family != AF_INET6) return std::nullopt;
  sockaddr_in6 ipv6 = {};
  std::memcpy(&ipv6, &name, sizeof ipv6);
  return Ipv6End(ipv6.sin6_addr, ipv6.sin6_port);
}

absl::Status KernelError(int error) {
  return SystemError(error, "cannot ask the kernel who owns a socket");
}

// Adds the owner of the socket at `local` that is connected to `remote`, if there is one. A
// `remote` with the port 0 asks for the socket that listens at `local`.
absl::Status AddOwner(const TcpEnd& local, const TcpEnd& remote, std::vector<uid_t>& owners) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request = {};
  request.header = {
      .nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST};
  request.body.sdiag_family = local.family;
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = local.port;
  id.idiag_dport = remote.port;
  std::ranges::copy(local.ip, id.idiag_src);
  std::ranges::copy(remote.ip, id.idiag_dst);
  id.idiag_if = kLoopbackIndex;
  std::ranges::fill(id.idiag_cookie, INET_DIAG_NOCOOKIE);

  const int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (kernel < 0) return KernelError(errno);
  const absl::Cleanup close_socket = [kernel] { close(kernel); };
  struct {
    nlmsghdr header;
    union {
      inet_diag_msg found;
      nlmsgerr refusal;
    };
  } answer = {};
  // The kernel answers before `send` returns. Attributes that follow the answer are cut off.
  if (send(kernel, &request, sizeof request, 0) < 0 ||
      recv(kernel, &answer, sizeof answer, MSG_DONTWAIT) < 0) {
    return KernelError(errno);
  }
  if (answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return answer.refusal.error == -ENOENT ? absl::OkStatus() : KernelError(-answer.refusal.error);
  }
  // Without such a connection, the kernel answers with any socket that listens at `local`. A socket
  // that its process has closed has no inode, and is shown as root's.
  const bool is_listener = answer.found.idiag_state == TCP_LISTEN;
  if (is_listener == (remote.port == 0) && answer.found.idiag_inode != 0) {
    owners.push_back(answer.found.idiag_uid);
  }
  return absl::OkStatus();
}

// Returns the users who could get this process's calls to a local address.
absl::StatusOr<std::vector<uid_t>> OwnersOfServer(std::string_view address) {
  if (absl::ConsumePrefix(&address, "unix:")) {
    struct stat file = {};
    if (stat(std::string(address).c_str(), &file) == 0) return std::vector{file.st_uid};
    return SystemError(errno, "cannot reach its socket");
  }
  const std::vector<TcpEnd> servers = EndsOf(address);
  std::vector<uid_t> owners;
  for (const TcpEnd& server : servers) GM_RETURN_IF_ERROR(AddOwner(server, {}, owners));
  if (owners.empty()) return absl::UnavailableError("no program listens there");
  // A connection outlasts the listener that has accepted it, and gRPC does not show its sockets.
  GM_ASSIGN_OR_RETURN(const auto descriptors, LocalFileSystem().List("/proc/self/fd"));
  for (const std::string& name : descriptors) {
    int descriptor = 0;
    if (!absl::SimpleAtoi(name, &descriptor)) continue;
    const std::optional<TcpEnd> server = EndOf(descriptor, getpeername);
    if (!server || std::ranges::count(servers, *server) == 0) continue;
    const std::optional<TcpEnd> own = EndOf(descriptor, getsockname);
    if (own) GM_RETURN_IF_ERROR(AddOwner(*server, *own, owners));
  }
  return owners;
}

}  // namespace

absl::StatusOr<uid_t> OwnerOfClient(std::string_view client, std::string_view server) {
  std::vector<uid_t> owners;
  for (const TcpEnd& from : EndsOf(client)) {
    for (const TcpEnd& to : EndsOf(server)) {
      if (from.family == to.family) GM_RETURN_IF_ERROR(AddOwner(from, to, owners));
    }
  }
  if (owners.size() == 1) return owners[0];
  return absl::UnavailableError(absl::StrCat("the kernel names no owner of the socket ", client));
}

bool IsOwnUserOrRoot(uid_t user) { return user == geteuid() || user == 0; }

absl::Status CheckCoordinatorUser(const Endpoint& endpoint) {
  const char* const variable = std::getenv(kCoordinatorUser);
  const std::string_view expected = variable == nullptr ? "" : variable;
  if (!endpoint.ca.empty() || !IsLocalAddress(endpoint.address) || expected == "any") {
    return absl::OkStatus();
  }
  GM_ASSIGN_OR_RETURN(const std::vector<uid_t> owners, OwnersOfServer(endpoint.address));
  for (const uid_t owner : owners) {
    if (IsOwnUserOrRoot(owner) || expected == absl::StrCat(owner)) continue;
    return absl::PermissionDeniedError(absl::StrCat(
        "the program at ", endpoint.address, " belongs to another Unix user, with the uid ", owner,
        ". If that is your coordinator, give its CA with --ca, or if it has no TLS, set ",
        kCoordinatorUser, "=", owner));
  }
  return absl::OkStatus();
}

}  // namespace gradmesh

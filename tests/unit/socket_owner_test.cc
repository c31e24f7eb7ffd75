#include "common/system/security/socket_owner.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <string>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "tests/unit/status_matchers.h"

namespace gradmesh {
namespace {

constexpr uid_t kStranger = 54321;

// A TCP socket that is bound to an address of loopback.
class LoopbackSocket {
 public:
  explicit LoopbackSocket(const std::string& host, const std::string& port = "0") : host_(host) {
    addrinfo* own = Resolve(host, port);
    descriptor_ = socket(own->ai_family, SOCK_STREAM, 0);
    const int on = 1;
    setsockopt(descriptor_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    CHECK_EQ(bind(descriptor_, own->ai_addr, own->ai_addrlen), 0);
    freeaddrinfo(own);
    // Both families keep the port at the same offset.
    sockaddr_in6 bound = {};
    socklen_t size = sizeof bound;
    getsockname(descriptor_, reinterpret_cast<sockaddr*>(&bound), &size);
    port_ = absl::StrCat(ntohs(bound.sin6_port));
  }
  LoopbackSocket(const LoopbackSocket&) = delete;
  LoopbackSocket& operator=(const LoopbackSocket&) = delete;
  ~LoopbackSocket() { Close(); }

  void Close() { close(std::exchange(descriptor_, -1)); }
  void GiveTo(uid_t user) const { CHECK_EQ(fchown(descriptor_, user, user), 0); }
  void Listen() const { CHECK_EQ(listen(descriptor_, 8), 0); }
  void ConnectTo(const std::string& host, const std::string& port) const {
    addrinfo* other = Resolve(host, port);
    CHECK_EQ(connect(descriptor_, other->ai_addr, other->ai_addrlen), 0);
    freeaddrinfo(other);
  }
  // Replaces the listener by the connection that it accepts.
  void KeepOnlyConnection() { close(std::exchange(descriptor_, accept(descriptor_, {}, {}))); }

  const std::string& port() const { return port_; }
  std::string address() const { return absl::StrCat(host_, ":", port_); }

 private:
  static addrinfo* Resolve(const std::string& host, const std::string& port) {
    const addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    CHECK_EQ(getaddrinfo(host.c_str(), port.c_str(), &hints, &found), 0);
    return found;
  }

  const std::string host_;
  std::string port_;
  int descriptor_ = -1;
};

auto HasNoOwner() { return FailsWith(absl::StatusCode::kUnavailable, "names no owner"); }

TEST(SocketOwner, NeedsTheWholePairOfAddressesAndAnOpenSocket) {
  LoopbackSocket server("127.0.0.1");
  LoopbackSocket client("127.0.0.1");
  server.Listen();
  client.ConnectTo("127.0.0.1", server.port());

  EXPECT_EQ(OwnerOfClient(client.address(), server.address()).value(), geteuid());
  EXPECT_THAT(OwnerOfClient("127.0.0.2:" + client.port(), server.address()), HasNoOwner());
  EXPECT_THAT(OwnerOfClient(client.address(), "127.0.0.2:" + server.port()), HasNoOwner());
  // The kernel answers this query with the listener.
  EXPECT_THAT(OwnerOfClient(server.address(), "127.0.0.1:1"), HasNoOwner());
  client.Close();
  EXPECT_THAT(OwnerOfClient(client.address(), server.address()), HasNoOwner());
}

TEST(SocketOwner, FindsAnIpv6SocketByItsIpv4Address) {
  if (access("/proc/net/tcp6", F_OK) != 0) GTEST_SKIP() << "needs IPv6";
  LoopbackSocket server("127.0.0.1");
  LoopbackSocket client("::ffff:127.0.0.1");
  server.Listen();
  client.ConnectTo("::ffff:127.0.0.1", server.port());

  EXPECT_THAT(OwnerOfClient("127.0.0.1:" + client.port(), server.address()), IsOk());
  EXPECT_THAT(OwnerOfClient(client.address(), "localhost:" + server.port()), IsOk());
}

TEST(SocketOwner, NoticesAConnectionThatOutlastsAnotherUsersListener) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root, to act as another user";
  LoopbackSocket strangers("127.0.0.1");
  const Endpoint endpoint = {strangers.address()};
  EXPECT_THAT(CheckCoordinatorUser(endpoint), FailsWith(absl::StatusCode::kUnavailable, "listens"));
  strangers.Listen();
  LoopbackSocket client("127.0.0.1");
  client.ConnectTo("127.0.0.1", strangers.port());
  strangers.KeepOnlyConnection();
  strangers.GiveTo(kStranger);
  LoopbackSocket own("127.0.0.1", strangers.port());
  own.Listen();

  EXPECT_THAT(CheckCoordinatorUser(endpoint),
              FailsWith(absl::StatusCode::kPermissionDenied, absl::StrCat(kStranger)));
  client.Close();
  EXPECT_THAT(CheckCoordinatorUser(endpoint), IsOk());
}

}  // namespace
}  // namespace gradmesh

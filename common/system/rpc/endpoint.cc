#include "common/system/rpc/endpoint.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"
#include "re2/re2.h"

namespace gradmesh {
namespace {

constexpr int64_t kLargestFile = 10'000'000;

}  // namespace

bool IsLocalAddress(std::string_view address) {
  static const LazyRE2 local = {R"(unix:.*|(127(\.\d{1,3}){3}|localhost|\[::1\]):\d+)"};
  return RE2::FullMatch(address, *local);
}

absl::StatusOr<Endpoint> ReadEndpoint(const EndpointFlags& flags) {
  Endpoint endpoint = {flags.address};
  if (const char* token = std::getenv(kTokenVariable)) endpoint.token = token;
  unsetenv(kTokenVariable);
  if (!flags.token_file.empty()) {
    // The message leaves out the path, in case the user has passed the token itself.
    const auto token = ReadFile(LocalFileSystem(), flags.token_file, kLargestFile);
    if (!token.ok()) return BadInput("--token-file must be the path of a file that can be read");
    endpoint.token = *token;
  }
  absl::StripAsciiWhitespace(&endpoint.token);
  if (!std::ranges::all_of(endpoint.token, absl::ascii_isgraph)) {
    return BadInput("the token has spaces or other characters that no token has");
  }
  if (!flags.ca.empty()) {
    GM_ASSIGN_OR_RETURN(endpoint.ca, ReadPem(flags.ca));
  } else if (!endpoint.token.empty()) {
    return BadInput("a token is sent only under TLS; give the cluster's CA with --ca");
  }
  return endpoint;
}

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  GM_ASSIGN_OR_RETURN(std::string text,
                      AsBadInput(ReadFile(LocalFileSystem(), path, kLargestFile)));
  if (text.find("-----BEGIN ") == std::string::npos) return BadInput(path, " is not a PEM file");
  return text;
}

}  // namespace gradmesh

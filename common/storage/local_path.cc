#include "common/storage/local_path.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh {

absl::Status CheckIsNoUrl(std::string_view path) {
  const std::string_view scheme = path.substr(0, path.find(":/"));
  const auto suits_scheme = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("+-.:").find(c) != std::string_view::npos;
  };
  if (scheme == path || scheme.empty() || !absl::ascii_isalpha(scheme[0]) ||
      !std::ranges::all_of(scheme, suits_scheme)) {
    return absl::OkStatus();
  }
  return BadInput(Quoted(path), " is a URL, but gradmesh reads and writes only files; ",
                  "mount that storage, or copy to and from a folder");
}

}  // namespace gradmesh

#include "common/storage/paths.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh {
namespace {

bool ConsistsOf(std::string_view text, std::string_view marks) {
  return !text.empty() && std::ranges::all_of(text, [&](char c) {
    return absl::ascii_isalnum(c) || marks.find(c) != std::string_view::npos;
  });
}

}  // namespace

absl::Status CheckPath(std::string_view path) {
  const std::string_view scheme = path.substr(0, path.find(":/"));
  if (scheme == path || !ConsistsOf(scheme, "+-.:") || !absl::ascii_isalpha(scheme[0])) {
    return absl::OkStatus();
  }
  // No message quotes the URL, because it may have a password or a signature in it.
  if (scheme != "s3") {
    return BadInput("this is a URL of the kind ", Quoted(scheme),
                    ", but gradmesh reads and writes only files and s3:// URLs; mount that "
                    "storage, or copy to and from a folder");
  }
  if (!IsUrl(path)) {
    return BadInput("this URL has only one slash after s3:, as Python's pathlib leaves it; ",
                    "write s3://BUCKET/KEY, and pass it as a string");
  }
  const std::string_view rest = path.substr(kS3Scheme.size());
  if (ConsistsOf(rest.substr(0, rest.find('/')), "-._")) return absl::OkStatus();
  return BadInput("a URL is s3://BUCKET/KEY, and a bucket's name has only letters, digits, dots ",
                  "and hyphens. Give credentials and an endpoint in the AWS_* variables");
}

absl::Status CheckIsNoUrl(std::string_view path) {
  GM_RETURN_IF_ERROR(CheckPath(path));
  if (!IsUrl(path)) return absl::OkStatus();
  return BadInput(Quoted(path), " is a URL, but this must be a path on a disk");
}

std::string JoinPath(std::string_view directory, std::string_view name) {
  return absl::StrCat(directory, directory.ends_with('/') ? "" : "/", name);
}

bool IsInside(std::string_view path, std::string_view folder) {
  return JoinPath(path, "").starts_with(JoinPath(folder, ""));
}

std::string NormalPath(std::string_view path) {
  if (!IsUrl(path)) return std::filesystem::path(path).lexically_normal();
  // The scheme's last slash serves as the root, which ".." cannot leave.
  const size_t root = kS3Scheme.size() - 1;
  return absl::StrCat(path.substr(0, root),
                      std::filesystem::path(path.substr(root)).lexically_normal().string());
}

std::string AbsolutePath(std::string_view path) {
  if (IsUrl(path)) return NormalPath(path);
  std::error_code error;
  return std::filesystem::absolute(path, error);
}

}  // namespace gradmesh

#include "common/job/path_tree.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/storage/paths.h"

namespace gradmesh {

bool PathTree::IsFile(const std::string& path) const { return files_.contains(NormalPath(path)); }

bool PathTree::IsFolder(const std::string& path) const {
  const std::string start = JoinPath(NormalPath(path), "");
  const auto first = files_.lower_bound(start);
  return first != files_.end() && first->starts_with(start);
}

std::vector<std::string> PathTree::List(const std::string& folder) const {
  const std::string start = JoinPath(NormalPath(folder), "");
  std::set<std::string> names;
  for (auto at = files_.lower_bound(start); at != files_.end() && at->starts_with(start); ++at) {
    names.insert(at->substr(start.size(), at->find('/', start.size()) - start.size()));
  }
  return {names.begin(), names.end()};
}

std::vector<std::string> PathTree::Glob(const std::string& pattern) const {
  const std::string normal(absl::StripSuffix(NormalPath(pattern), "/"));
  std::set<std::string> paths;
  for (std::string path : files_) {
    for (auto deeper = std::ranges::count(path, '/') - std::ranges::count(normal, '/'); deeper > 0;
         --deeper) {
      path = ParentOf(path);
    }
    if (fnmatch(normal.c_str(), path.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0) paths.insert(path);
  }
  return {paths.begin(), paths.end()};
}

std::string CommonFolder(const std::vector<std::string>& files) {
  std::string_view start = files.front();
  for (const std::string& file : files) start = absl::FindLongestCommonPrefix(start, file);
  return ParentOf(start);
}

}  // namespace gradmesh

// The folders that a set of files implies, as uploads have none of their own.

#ifndef GRADMESH_COMMON_JOB_PATH_TREE_H_
#define GRADMESH_COMMON_JOB_PATH_TREE_H_

#include <set>
#include <string>
#include <vector>

namespace gradmesh {

class PathTree {
 public:
  // Adds a file, whose path must be absolute and normal.
  void Add(std::string path) { files_.insert(std::move(path)); }

  bool IsFile(const std::string& path) const;
  bool IsFolder(const std::string& path) const;
  // Returns the sorted names in a folder, or none if the tree has no such folder.
  std::vector<std::string> List(const std::string& folder) const;
  // Returns the files and folders that match a shell pattern, sorted.
  std::vector<std::string> Glob(const std::string& pattern) const;

 private:
  std::set<std::string> files_;
};

// Returns the deepest folder that contains all these files, of which there must be at least one.
std::string CommonFolder(const std::vector<std::string>& files);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_PATH_TREE_H_

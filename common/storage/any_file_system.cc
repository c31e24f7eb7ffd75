// AnyFileSystem: sends each call to this host's disks or to S3, by its path.

#include <dlfcn.h>

#include <algorithm>

#include "common/base/status.h"
#include "common/storage/forwarding_file_system.h"

namespace gradmesh {
namespace {

// The AWS SDK brings twenty libraries, so it is in a module that only programs with a URL load.
absl::StatusOr<FileSystem*> LoadS3() {
  void* const module = dlopen("$ORIGIN/gradmesh-s3.so", RTLD_NOW | RTLD_LOCAL);
  void* const entry = module == nullptr ? nullptr : dlsym(module, "GradmeshS3FileSystem");
  if (entry != nullptr) return reinterpret_cast<FileSystem* (*)()>(entry)();
  return absl::FailedPreconditionError(
      absl::StrCat("cannot load gradmesh-s3.so, which s3:// needs: ", dlerror()));
}

class Router final : public ForwardingFileSystem {
  absl::Status Forward(std::span<const std::string> paths, Access /*access*/, Call call) override {
    if (std::ranges::none_of(paths, IsUrl)) return call(LocalFileSystem());
    if (!std::ranges::all_of(paths, IsUrl)) {
      return absl::FailedPreconditionError(
          absl::StrCat(paths.front(), " and ", paths.back(), " are not in one store"));
    }
    static const auto& s3 = *new absl::StatusOr<FileSystem*>(LoadS3());
    return s3.ok() ? call(**s3) : s3.status();
  }
};

}  // namespace

FileSystem& AnyFileSystem() {
  static auto* const files = new Router;
  return *files;
}

}  // namespace gradmesh

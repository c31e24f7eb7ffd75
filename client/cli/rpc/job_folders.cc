#include "client/cli/rpc/job_folders.h"

#include <unistd.h>

#include <optional>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/storage/forwarding_file_system.h"
#include "re2/re2.h"

namespace gradmesh::cli {
namespace {

// A file that the coordinator reads. It keeps the latest part, so it is not thread-safe.
class RemoteJobFile final : public File {
 public:
  RemoteJobFile(const Client& client, v1::ReadJobFileRequest request, std::string path)
      : client_(client), request_(std::move(request)), path_(std::move(path)) {}

  absl::Status Fetch(int64_t offset) const {
    part_.clear_data();
    request_.set_offset(offset);
    GM_ASSIGN_OR_RETURN(part_, client_.CallWithRetries(&Api::ReadJobFile, request_));
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Size() const override { return part_.size(); }

  absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const override {
    int64_t done = 0;
    while (done < std::ssize(buffer) && offset + done < part_.size()) {
      const int64_t at = offset + done;
      if (at < request_.offset() || at >= request_.offset() + std::ssize(part_.data())) {
        GM_RETURN_IF_ERROR(Fetch(at));
        if (part_.data().empty()) break;
      }
      done += static_cast<int64_t>(
          part_.data().copy(&buffer[done], buffer.size() - done, at - request_.offset()));
    }
    return done;
  }

  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override {
    return absl::UnimplementedError(path_ + " is on the cluster, and cannot be mapped");
  }
  std::string Location() const override { return path_; }

 private:
  const Client& client_;
  mutable v1::ReadJobFileRequest request_;
  mutable v1::ReadJobFileResponse part_;
  const std::string path_;
};

class JobFolders final : public ForwardingFileSystem {
 public:
  JobFolders(Client client, const std::string& job_directory)
      : client_(std::move(client)),
        jobs_(JoinPath(NormalPath(ParentOf(job_directory)), "")),
        is_remote_(IsUrl(job_directory) || access(job_directory.c_str(), R_OK | X_OK) != 0) {}

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    const std::optional<v1::ReadJobFileRequest> request = RequestFor(path);
    if (!request) return ForwardingFileSystem::Open(path);
    auto file = std::make_unique<RemoteJobFile>(client_, *request, path);
    const absl::Status status = file->Fetch(0);
    // The coordinator refuses the names of files that it does not serve.
    if (absl::IsInvalidArgument(status)) return absl::NotFoundError(status.message());
    GM_RETURN_IF_ERROR(status);
    return file;
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override {
    if (!RequestFor(directory)) return ForwardingFileSystem::List(directory);
    GM_ASSIGN_OR_RETURN(const std::string lines,
                        ReadFile(*this, JoinPath(directory, ""), /*limit=*/INT32_MAX));
    std::vector<std::string> names = absl::StrSplit(lines, '\n', absl::SkipEmpty());
    return names;
  }

  absl::StatusOr<bool> Exists(const std::string& path) override {
    if (!RequestFor(path)) return ForwardingFileSystem::Exists(path);
    absl::Status status = List(path).status();
    if (absl::IsNotFound(status)) status = Open(path).status();
    if (absl::IsNotFound(status)) return false;
    GM_RETURN_IF_ERROR(status);
    return true;
  }

 private:
  absl::Status Forward(std::span<const std::string> /*paths*/, Access /*access*/,
                       Call call) override {
    return call(AnyFileSystem());
  }

  // Returns nothing for a path that the coordinator need not read.
  std::optional<v1::ReadJobFileRequest> RequestFor(const std::string& path) const {
    static const LazyRE2 id_and_name = {R"((\d+)/(.*))"};
    const std::string normal = NormalPath(path);
    std::string_view rest = normal;
    int64_t id = 0;
    v1::ReadJobFileRequest request;
    if (!is_remote_ || !absl::ConsumePrefix(&rest, jobs_) ||
        !RE2::FullMatch(rest, *id_and_name, &id, request.mutable_name())) {
      return std::nullopt;
    }
    request.set_id(id);
    return request;
  }

  const Client client_;
  const std::string jobs_;
  const bool is_remote_;
};

}  // namespace

std::unique_ptr<FileSystem> WithJobFolders(Client client, const std::string& job_directory) {
  return std::make_unique<JobFolders>(std::move(client), job_directory);
}

}  // namespace gradmesh::cli

#include "client/cli/job/job_options.h"

#include "absl/strings/str_replace.h"
#include "client/cli/local/buckets.h"
#include "common/base/status.h"
#include "common/job/resolve.h"
#include "re2/re2.h"

namespace gradmesh::cli {
namespace {

absl::Status SetMesh(const std::string& mesh, JobFile& file) {
  static const LazyRE2 form = {R"(\s*\w+\s*=\s*[-.\w]+\s*(,\s*\w+\s*=\s*[-.\w]+\s*)*)"};
  const std::string origin = "--mesh " + mesh;
  if (!RE2::FullMatch(mesh, *form)) {
    return BadInput(origin, ": expected the sizes of the axes, such as data=2,model=2");
  }
  return file.Set("layout.mesh", absl::StrCat("{", absl::StrReplaceAll(mesh, {{"=", ": "}}), "}"),
                  origin);
}

}  // namespace

absl::StatusOr<LoadedJob> LoadJob(const JobOptions& options) {
  GM_RETURN_IF_ERROR(CheckBucket(options.path));
  GM_ASSIGN_OR_RETURN(JobFile file, JobFile::Load(options.path));
  return ChangeJob(std::move(file), options);
}

absl::Status ApplySettings(const std::vector<std::string>& settings, JobFile& file) {
  for (const std::string& setting : settings) {
    // Messages quote no URL from here, because a wrong one may have a password in it.
    const size_t url = setting.find(":/");
    const std::string origin =
        absl::StrCat("--set ", setting.substr(0, url), url == std::string::npos ? "" : ":...");
    const size_t equals = setting.find('=');
    if (equals == std::string::npos) {
      return BadInput(origin, ": expected PATH=VALUE, such as train.epochs=1");
    }
    GM_RETURN_IF_ERROR(file.Set(setting.substr(0, equals), setting.substr(equals + 1), origin));
  }
  return absl::OkStatus();
}

absl::StatusOr<LoadedJob> ChangeJob(JobFile file, const JobOptions& options) {
  GM_RETURN_IF_ERROR(ApplySettings(options.settings, file));
  if (options.profile && !file.spec().has_profile()) {
    GM_RETURN_IF_ERROR(file.Set("profile", "{}", "--profile"));
  }
  if (options.mesh) {
    // An axis of size -1 is inferred from the job's number of ranks, so that number must stay.
    const bool keeps_ranks = options.mesh->find("-1") != std::string::npos;
    if (!keeps_ranks) GM_RETURN_IF_ERROR(file.Set("resources.ranks", "null", "--mesh"));
    GM_RETURN_IF_ERROR(SetMesh(*options.mesh, file));
  }
  if (options.ranks) {
    const std::string ranks = absl::StrCat(*options.ranks);
    GM_RETURN_IF_ERROR(file.Set("resources.ranks", ranks, "--ranks " + ranks));
  }
  absl::StatusOr<v1::JobSpec> resolved = ResolveJob(file.spec());
  if (!resolved.ok()) return file.Locate(resolved.status());
  return LoadedJob{std::move(file), *std::move(resolved)};
}

}  // namespace gradmesh::cli

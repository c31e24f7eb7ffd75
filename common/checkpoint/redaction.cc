#include "common/checkpoint/redaction.h"

#include <map>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/base/text.h"
#include "common/job/change_paths.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "common/storage/file_system.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/util/message_differencer.h"
#include "re2/re2.h"

namespace gradmesh::checkpoint {
namespace {

constexpr std::string_view kWarningLabel = "warning: ";

// Folders may have spaces in their names, so those that the job names are looked for first.
std::string WithoutFolders(const v1::Job& job, std::string_view text) {
  static const LazyRE2 other_folder = {R"re((^|[\s("])/(?:[^\s/"]+/)+)re"};
  std::map<std::string, std::string> folders;
  const auto add = [&](const std::string& folder) {
    if (folder.starts_with('/')) folders[Printable(JoinPath(folder, ""))] = "";
  };
  add(job.directory());
  add(ParentOf(job.directory()));
  for (const NamedPath& named : PathsOf(job.spec())) {
    add(ParentOf(named.path.substr(0, named.path.find_first_of("*?["))));
    add(ParentOf(named.path));
  }
  std::string stripped = absl::StrReplaceAll(text, folders);
  RE2::GlobalReplace(&stripped, *other_folder, R"(\1)");
  return stripped;
}

// Blanks the quoted cells in a warning. Names of workers and of the job's own parts are quoted too,
// and are kept.
std::string WithoutCells(const v1::Job& job, std::string_view warning) {
  static const LazyRE2 quoted = {R"re((.*?)"((?:[^"\\]|\\.)*)")re"};
  static const LazyRE2 up_to_row = {R"(^([^"]*?/.*?:\d+): )"};
  // What follows the place of a row may also show a cell without quotes.
  if (std::string place; RE2::PartialMatch(warning, *up_to_row, &place)) return place;
  const std::string spec = ToJson(job.spec(), /*on_one_line=*/true);
  std::string kept;
  for (std::string before, word; RE2::Consume(&warning, *quoted, &before, &word);) {
    const bool is_name = before.ends_with("worker ") ||
                         absl::StrContains(spec, '"' + word.substr(0, word.find('/')) + '"');
    absl::StrAppend(&kept, before, "\"", is_name ? word : "...", "\"");
  }
  return absl::StrCat(kept, warning);
}

}  // namespace

v1::JobSpec Redacted(v1::JobSpec spec) {
  ChangePaths(spec, LastPart);
  return spec;
}

v1::DataSummary Redacted(v1::DataSummary data) {
  data.clear_directory();
  data.clear_warnings();
  for (auto* sources : {data.mutable_train_sources(), data.mutable_eval_sources()}) {
    for (v1::DataSummary::Source& source : *sources) source.set_path(LastPart(source.path()));
  }
  for (auto& [name, summary] : *data.mutable_features()) {
    summary.clear_smallest();
    summary.clear_fraction();
    summary.clear_longest_place();
    summary.clear_not_a_sign();
    if (summary.form() == v1::FeatureSummary::NUMBERS) {
      summary.clear_largest();
      summary.clear_largest_in_training();
    } else if (summary.larger_in_evaluation() > 0) {
      summary.clear_largest();
    } else if (summary.has_largest()) {
      // The largest id stays, as it is the size of an embedding table, which a warm start needs.
      summary.mutable_largest()->clear_place();
    }
  }
  return data;
}

v1::ModelManifest Redacted(v1::ModelManifest manifest) {
  *manifest.mutable_job() = Redacted(manifest.job());
  manifest.mutable_job()->clear_shared_with();
  *manifest.mutable_data() = Redacted(manifest.data());
  return manifest;
}

v1::Job Redacted(v1::Job job) {
  for (std::string& warning : *job.mutable_warnings()) {
    warning = WithoutFolders(job, WithoutCells(job, warning));
  }
  job.set_reason(WithoutFolders(job, job.reason()));
  if (job.has_failure()) {
    job.mutable_failure()->set_message(WithoutFolders(job, job.failure().message()));
  }
  for (v1::Checkpoint& checkpoint : *job.mutable_checkpoints()) {
    checkpoint.set_directory(WithoutFolders(job, checkpoint.directory()));
  }
  job.clear_directory();
  *job.mutable_spec() = Redacted(job.spec());
  return job;
}

std::string RedactedModelManifest(std::string text) {
  v1::ModelManifest manifest;
  if (!google::protobuf::json::JsonStringToMessage(text, &manifest).ok()) return text;
  const v1::ModelManifest redacted = Redacted(manifest);
  if (google::protobuf::util::MessageDifferencer::Equals(manifest, redacted)) return text;
  return ToJson(redacted);
}

std::string RedactedEvent(const v1::Job& job, std::string_view text) {
  if (!absl::ConsumePrefix(&text, kWarningLabel)) return WithoutFolders(job, text);
  return absl::StrCat(kWarningLabel, WithoutFolders(job, WithoutCells(job, text)));
}

v1::JobSpec WithRootedPaths(v1::JobSpec spec) {
  ChangePaths(spec,
              [](const std::string& path) { return path.starts_with('/') ? path : "/" + path; });
  return spec;
}

}  // namespace gradmesh::checkpoint

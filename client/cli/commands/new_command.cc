// `gradmesh new`: surveys the user's data, and writes the job file that scaffold/ drafts from that.

#include <filesystem>
#include <iostream>

#include "absl/strings/str_replace.h"
#include "client/cli/commands/commands.h"
#include "client/cli/local/buckets.h"
#include "client/cli/local/data_reader.h"
#include "client/cli/local/empty_folder.h"
#include "client/cli/scaffold/column_roles.h"
#include "client/cli/scaffold/job_draft.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/features.h"
#include "common/job/rules.h"
#include "common/storage/file_system.h"
#include "common/system/process/stop_signals.h"
#include "nlohmann/json.hpp"

namespace gradmesh::cli {
namespace {

namespace fs = std::filesystem;

// Returns the job's data section as the command line gives it, validated but without features.
absl::StatusOr<v1::DataSpec> DataOf(const Arguments& arguments) {
  for (const auto* texts : {&arguments.data, &arguments.columns}) {
    for (const std::string& text : *texts) {
      if (!IsUtf8(text)) return BadInput(Quoted(text), " is not UTF-8");
    }
  }
  const nlohmann::json given = {
      {"data", {{"train", arguments.data}, {"columns", arguments.columns}}}};
  GM_ASSIGN_OR_RETURN(JobFile file, JobFile::Parse(given.dump(), "new"));
  GM_RETURN_IF_ERROR(ApplySettings(arguments.job.settings, file));
  v1::JobSpec rest = file.spec();
  v1::DataSpec data = std::move(*rest.mutable_data());
  rest.clear_data();
  if (rest.ByteSizeLong() > 0 || !data.features().empty()) {
    return BadInput(
        "with new, --set takes only keys that say how the data is read, such as data.eval; change "
        "features and other keys in the job file afterwards");
  }
  v1::DataSpec checked = data;
  (*checked.mutable_features())["any"].mutable_number();
  GM_RETURN_IF_ERROR(ApplyRules(checked));
  GM_RETURN_IF_ERROR(ResolveData(checked));
  if (data.has_delimiter()) data.set_delimiter(checked.delimiter());
  return data;
}

// Has gradmesh-prepare read the files, and returns its statistics of each column, the label first.
absl::StatusOr<v1::DataSurvey> Survey(const v1::DataSpec& data, const std::string& label,
                                      bool training_files_only) {
  std::vector<std::string> command = {"survey", "--label=" + label};
  if (training_files_only) command.emplace_back("--training");
  GM_ASSIGN_OR_RETURN(const std::string answer, AskDataReader(data, std::move(command)));
  v1::DataSurvey survey;
  if (!survey.ParseFromString(answer)) return absl::InternalError("the survey is damaged");
  if (survey.error().empty()) return survey;
  return BadInput(absl::StrReplaceAll(
      survey.error(),
      {{"its columns in data.columns", "its columns with --columns"},
       {R"(no column "label")", R"(no column "label" to predict; name one with --label)"}}));
}

// Surveys the data, and adds the missing-value markers that it finds, such as "?", to `data`. A
// marker applies to every column, so the survey is repeated until no new one appears.
absl::StatusOr<v1::DataSurvey> SurveyUntilSettled(const Arguments& arguments, v1::DataSpec& data) {
  while (true) {
    GM_ASSIGN_OR_RETURN(v1::DataSurvey survey,
                        Survey(data, arguments.label, /*training_files_only=*/false));
    std::set<std::string> markers = MissingMarkers(survey, arguments.task);
    for (const std::string& known : data.missing_values()) markers.erase(known);
    if (markers.empty()) return survey;
    data.mutable_missing_values()->Add(markers.begin(), markers.end());
  }
}

// Makes `paths` relative to the job file's `folder`. A path that would need more than one ".."
// stays absolute, and so does a URL.
void MakeRelative(const fs::path& folder, google::protobuf::RepeatedPtrField<std::string>& paths) {
  for (std::string& path : paths) {
    if (IsUrl(path)) continue;
    const std::string relative = fs::path(path).lexically_relative(folder);
    if (!relative.empty() && !relative.starts_with("../../")) path = relative;
  }
}

}  // namespace

absl::Status New(const Arguments& arguments) {
  const std::string out = arguments.out.empty() ? "job.yaml" : arguments.out;
  if (out != "-") GM_RETURN_IF_ERROR(CheckIsNewFile(out));
  GM_ASSIGN_OR_RETURN(v1::DataSpec data, DataOf(arguments));
  v1::JobSpec reading;
  *reading.mutable_data() = data;
  GM_RETURN_IF_ERROR(CheckBucketsOf(reading));
  CatchStopSignals();
  GM_ASSIGN_OR_RETURN(const v1::DataSurvey survey, SurveyUntilSettled(arguments, data));
  v1::DataSurvey training = survey;
  if (!data.eval().empty()) {
    GM_ASSIGN_OR_RETURN(training, Survey(data, arguments.label, /*training_files_only=*/true));
  }
  const std::string file = LastPart(data.train(0));
  const std::string stem = file.substr(0, std::min<size_t>(file.find_first_of(".*?["), 100));
  if (!IsUrl(out)) {
    std::error_code error;
    const fs::path folder = fs::weakly_canonical(fs::absolute(out, error).parent_path(), error);
    MakeRelative(folder, *data.mutable_train());
    MakeRelative(folder, *data.mutable_eval());
  }
  GM_ASSIGN_OR_RETURN(const std::string text,
                      DraftJob(stem.empty() || !IsUtf8(stem) ? "job" : stem, std::move(data),
                               training, survey, arguments.task));
  if (out == "-") {
    std::cout << text;
    return absl::OkStatus();
  }
  GM_RETURN_IF_ERROR(WriteFile(AnyFileSystem(), out, text));
  std::cout << "wrote " << Printable(out) << "; to train it, run: gradmesh run " << Printable(out)
            << '\n';
  return absl::OkStatus();
}

}  // namespace gradmesh::cli

// gradmesh-prepare is the only program that parses data files. A worker starts it for a job's
// prepare task, and the client for `gradmesh new`, `gradmesh extract` and uploads.

#include <iostream>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/system/process/program.h"
#include "worker/data/extract.h"
#include "worker/data/named_files.h"
#include "worker/data/survey.h"
#include "worker/lease/task_runner.h"
#include "worker/prepare/task.h"

namespace gradmesh::prepare {
namespace {

absl::Status PrepareTask(Lease& lease, FileSystem& files, v1::Outcome& outcome) {
  GM_ASSIGN_OR_RETURN(*outcome.mutable_prepared(),
                      Prepare(files, lease.task(),
                              [&](const v1::ReadProgress& progress) { lease.Report(progress); }));
  return absl::OkStatus();
}

absl::StatusOr<v1::DataSpec> ReadQuestion(const std::string& folder) {
  GM_ASSIGN_OR_RETURN(const std::string bytes,
                      ReadFile(LocalFileSystem(), JoinPath(folder, "data"), INT32_MAX));
  v1::DataSpec spec;
  if (!spec.ParseFromString(bytes)) return BadInput(folder, " holds no DataSpec");
  return spec;
}

absl::Status WriteAnswer(const std::string& folder, std::string_view answer) {
  return WriteFile(LocalFileSystem(), JoinPath(folder, "answer"), answer);
}

absl::Status ListFiles(const std::string& folder) {
  GM_ASSIGN_OR_RETURN(const v1::DataSpec spec, ReadQuestion(folder));
  return WriteAnswer(folder, absl::StrJoin(data::ListNamedFiles(spec), std::string(1, '\0')));
}

absl::Status SurveyData(const std::string& folder, const std::string& label, bool is_of_training) {
  GM_ASSIGN_OR_RETURN(const v1::DataSpec spec, ReadQuestion(folder));
  const absl::StatusOr<v1::DataSurvey> found =
      data::Survey(AnyFileSystem(), spec, label, is_of_training);
  v1::DataSurvey survey = found.value_or(v1::DataSurvey());
  survey.set_error(Printable(found.status().message()));
  return WriteAnswer(folder, survey.SerializeAsString());
}

[[noreturn]] void Main(int argc, char** argv) {
  CLI::App app("Reads the data of a gradmesh job. It is not for use by hand.", "gradmesh-prepare");
  app.require_subcommand(1);
  TaskFlags flags;
  AddRunCommand(app, flags);
  std::string folder;
  std::string label;
  bool is_of_training = false;
  CLI::App& survey = *app.add_subcommand("survey", "Look at data for gradmesh new");
  survey.add_option("--folder", folder, "With the DataSpec `data`; gets a DataSurvey as `answer`");
  survey.add_option("--label", label);
  survey.add_flag("--training", is_of_training, "Leave out the files for evaluation");
  CLI::App& named = *app.add_subcommand("files", "List the images and sounds that tables name");
  named.add_option("--folder", folder, "With the DataSpec `data`; gets the paths as `answer`");
  std::string job;
  bool lists_files = false;
  CLI::App& extract = *app.add_subcommand("extract", "Read cells for the Python client");
  extract.add_option("job", job, "A job file with only `data`; its folder gets the cells");
  extract.add_flag("--files", lists_files, "List the images and sounds that tables name instead");
  StartProgram(app, argc, argv);
  if (named.parsed()) EndProgram(app, ListFiles(folder));
  if (lists_files) EndProgram(app, data::ExtractNamedFiles(job, std::cout));
  if (extract.parsed()) EndProgram(app, data::Extract(job, std::cout));
  EndProgram(app, survey.parsed() ? SurveyData(folder, label, is_of_training)
                                  : RunLeasedTask(flags, {PrepareTask}));
}

}  // namespace
}  // namespace gradmesh::prepare

int main(int argc, char** argv) { gradmesh::prepare::Main(argc, argv); }

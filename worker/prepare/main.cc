// gradmesh-prepare is the only program that parses data files. A worker starts it for a job's
// prepare task, and the client for `gradmesh new` and `gradmesh extract`.

#include <iostream>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/system/process/program.h"
#include "worker/data/extract.h"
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

absl::Status SurveyData(const std::string& folder, const std::string& label, bool is_of_training) {
  FileSystem& files = LocalFileSystem();
  GM_ASSIGN_OR_RETURN(const std::string bytes,
                      ReadFile(files, JoinPath(folder, "data"), INT32_MAX));
  v1::DataSpec spec;
  if (!spec.ParseFromString(bytes)) return BadInput(folder, " holds no DataSpec");
  const absl::StatusOr<v1::DataSurvey> found =
      data::Survey(AnyFileSystem(), spec, label, is_of_training);
  v1::DataSurvey survey = found.value_or(v1::DataSurvey());
  survey.set_error(Printable(found.status().message()));
  return WriteFile(files, JoinPath(folder, "survey"), survey.SerializeAsString());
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
  survey.add_option("--folder", folder, "With the DataSpec `data`; gets the DataSurvey `survey`");
  survey.add_option("--label", label);
  survey.add_flag("--training", is_of_training, "Leave out the files for evaluation");
  std::string job;
  CLI::App& extract = *app.add_subcommand("extract", "Read cells for the Python client");
  extract.add_option("job", job, "A job file with only `data`; its folder gets the cells");
  StartProgram(app, argc, argv);
  if (extract.parsed()) EndProgram(app, data::Extract(job, std::cout));
  EndProgram(app, survey.parsed() ? SurveyData(folder, label, is_of_training)
                                  : RunLeasedTask(flags, {PrepareTask}));
}

}  // namespace
}  // namespace gradmesh::prepare

int main(int argc, char** argv) { gradmesh::prepare::Main(argc, argv); }

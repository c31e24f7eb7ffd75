#include "client/cli/commands.h"
#include "common/process/program.h"
#include "common/rpc/rpc.h"

namespace gradmesh::cli {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.footer("Example: gradmesh run job.yaml --ranks 2 --set train.epochs=1");

    CLI::App& run = WithJob(Add("run", "Train a job on this host, with no cluster", Run));
    run.add_option("--out", arguments_.out, "The folder for the model; by default runs/NAME");
    run.add_flag("--json", arguments_.json, "Print the job as a line of JSON whenever it changes");
    run.add_flag("--resume", arguments_.resume,
                 "Go on from the newest checkpoint in that folder, if it has one");
    CLI::App& check =
        WithJob(Add("check", "Show a job's shapes, layout and memory, without training", Check));
    WithJson(check);
    check.add_flag("--print-spec", arguments_.print_spec,
                   "Print the job with all its defaults, as JSON");
    CLI::App& submit =
        WithJob(Remote("submit", "Queue a job on a cluster and print its id", Submit));
    submit.add_flag("--wait", arguments_.wait, "Follow the job until it has ended");
    submit
        .add_option(
            "--resume", arguments_.id,
            "Go on from the newest checkpoint of this ended job; by default with its job file")
        ->check(CLI::PositiveNumber);
    submit.get_option("job")->required(false);
    WithJson(WithId(Remote("status", "Show a job's state, progress and layout", Status)));
    WithJson(Remote("jobs", "List the jobs, newest first", Jobs));
    CLI::App& logs = WithId(Remote("logs", "Print the history of a job", Logs));
    logs.add_option("--rank", arguments_.rank, "Print the output of this rank instead");
    WithId(Remote("cancel", "End a job", Cancel));
    WithId(Remote("pause", "Have a job save a checkpoint and give up its slots", Pause));
    WithId(Remote("resume", "Queue a paused job again", Resume));
    WithId(Remote("checkpoint", "Have a running job save a checkpoint", Checkpoint));
    CLI::App& checkpoints =
        WithSource(Remote("checkpoints", "List a job's checkpoints, and verify them", Checkpoints));
    WithJson(checkpoints);
    checkpoints.add_flag("--quick", arguments_.quick, "Check only that their files are there");
    CLI::App& exporter = WithSource(Remote("export", "Make a model of a checkpoint", Export));
    exporter.add_option("--step", arguments_.step,
                        "A checkpoint's step, or best; by default the newest");
    exporter.add_option("--out", arguments_.out, "The folder for the model")->required();
    WithJson(Remote("workers", "List the workers and their slots", Workers));
  }

  int Main(int argc, char** argv) {
    if (const std::optional<int> status = StartProgram(app_, argc, argv)) return *status;
    return FinishProgram(app_, chosen_(arguments_));
  }

 private:
  using Command = absl::Status (*)(const Arguments&);

  CLI::App& Add(const std::string& name, const std::string& purpose, Command command) {
    return *app_.add_subcommand(name, purpose)->callback([this, command] { chosen_ = command; });
  }

  CLI::App& Remote(const std::string& name, const std::string& purpose, Command command) {
    CLI::App& app = Add(name, purpose, command);
    app.add_option("--coordinator", arguments_.coordinator, "HOST:PORT or unix:PATH")
        ->envname("GRADMESH_COORDINATOR")
        ->capture_default_str();
    return app;
  }

  CLI::App& WithJob(CLI::App& app) {
    JobOptions& job = arguments_.job;
    app.add_option("job", job.path, "A YAML or JSON job file")->required();
    app.add_option("--ranks", job.ranks, "The number of ranks");
    app.add_option("--mesh", job.mesh, "Such as data=2,model=2; replaces the job's mesh and ranks");
    app.add_option("--set", job.settings, "Such as train.epochs=1; may be repeated")
        ->allow_extra_args(false);
    return app;
  }

  CLI::App& WithId(CLI::App& app) {
    app.add_option("id", arguments_.id, "The job's id")->required();
    return app;
  }

  CLI::App& WithSource(CLI::App& app) {
    app.add_option("source", arguments_.source, "A job's folder or id")->required();
    return app;
  }

  void WithJson(CLI::App& app) { app.add_flag("--json", arguments_.json, "Print JSON"); }

  CLI::App app_{"Trains one job on any mesh, with the same numbers.", "gradmesh"};
  Arguments arguments_ = {.coordinator = kDefaultCoordinator};
  Command chosen_ = nullptr;
};

}  // namespace
}  // namespace gradmesh::cli

int main(int argc, char** argv) { return gradmesh::cli::CommandLine().Main(argc, argv); }

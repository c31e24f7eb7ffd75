#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "client/cli/commands/commands.h"
#include "common/base/status.h"
#include "common/storage/local_path.h"
#include "common/system/process/program.h"

namespace gradmesh::cli {
namespace {

std::string DefaultConfig() {
  const char* const folder = std::getenv("XDG_CONFIG_HOME");
  const char* const home = std::getenv("HOME");
  return absl::StrCat(folder != nullptr && *folder != '\0'
                          ? folder
                          : absl::StrCat(home == nullptr ? "" : home, "/.config"),
                      "/gradmesh/client.toml");
}

absl::Status CheckPaths(const Arguments& arguments) {
  const std::vector single = {arguments.out, arguments.source, arguments.job.path,
                              arguments.storage};
  for (const auto* paths : {&single, &arguments.data, &arguments.roots}) {
    for (const std::string& path : *paths) GM_RETURN_IF_ERROR(CheckIsNoUrl(path));
  }
  return absl::OkStatus();
}

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.footer(
        "Example: gradmesh run job.yaml --ranks 2 --set train.epochs=1\nEach command has a --help "
        "of its own.");
    AddLocalCommands();
    AddModelCommands();
    AddJobCommands();
    AddClusterCommands();
  }

  [[noreturn]] void Main(int argc, char** argv) {
    StartProgram(app_, argc, argv);
    const absl::Status paths = CheckPaths(arguments_);
    EndProgram(app_, paths.ok() ? chosen_(arguments_) : paths);
  }

 private:
  using Command = absl::Status (*)(const Arguments&);

  void AddLocalCommands() {
    group_ = "On this host";
    Add("demo", "Make up film ratings, train on two ranks, and predict", Demo)
        .add_option("--out", arguments_.out, "A new or empty folder; by default gradmesh-demo");
    CLI::App& doctor = Remote("doctor --on-cluster", "Check this host or a cluster", Doctor);
    doctor.add_flag("--on-cluster", arguments_.on_cluster, "Check all workers, not this host");
    doctor
        .add_option("--ranks", arguments_.job.ranks,
                    "Of the trial; by default each free GPU, or else slot, and here at most 8")
        ->check(CLI::Range(1, 4096));
    CLI::App& draft = Add("new train.csv --label price", "Write a job that suits a data file", New);
    draft.add_option("data", arguments_.data, "Files or patterns")->required();
    draft.add_option("--label", arguments_.label, "The column to predict")->required();
    draft.add_option("--columns", arguments_.columns, "Such as a,b,c, for a file with no header")
        ->delimiter(',')
        ->allow_extra_args(false);
    draft.add_option("--task", arguments_.task, "By default, what the label seems to need")
        ->check(CLI::IsMember({"classify", "regress"}));
    Repeated(draft, "--set", arguments_.job.settings, "Such as data.eval=test.csv");
    draft.add_option("--out", arguments_.out, "A new file, or - to print it; by default job.yaml");
    CLI::App& run = WithJob(Add("run job.yaml --ranks 2", "Train a job, with no cluster", Run));
    run.add_option("--out", arguments_.out, "The folder for the model; by default runs/NAME");
    run.add_flag("--json", arguments_.json, "Print the job as a line of JSON whenever it changes");
    run.add_flag("--resume", arguments_.resume,
                 "Go on from the newest checkpoint in that folder, if it has one");
    CLI::App& check =
        WithJson(WithJob(Add("check job.yaml --ranks 64",
                             "Show a job's shapes, layout and memory, without training", Check)));
    check.add_flag("--print-spec", arguments_.print_spec,
                   "Print the job with all its defaults, as JSON");
    CLI::App& checkpoints = WithJson(WithSource(Remote(
        "checkpoints runs/films", "List a job's checkpoints, and verify them", Checkpoints)));
    checkpoints.add_flag("--quick", arguments_.quick, "Check only the sizes of their files");
    CLI::App& exporter = WithSource(
        Remote("export runs/films --step best --out best", "Make a model of a checkpoint", Export));
    exporter.add_option("--step", arguments_.step,
                        "A checkpoint's step, or best; by default the newest");
    exporter.add_option("--out", arguments_.out, "The folder for the model")->required();
    // The help hides a command that has no group.
    Add("extract job.json", "Read cells for the Python client; not for use by hand", Extract)
        .group("")
        ->add_option("job", arguments_.job.path)
        ->required();
  }

  void AddModelCommands() {
    group_ = "With a trained model";
    CLI::App& predict = WithModel(
        Remote("predict runs/films --data new.csv", "Print a line of JSON for each row", Predict));
    Repeated(predict, "--input", arguments_.inputs,
             "COLUMN=VALUE, instead of a file; a column that comes again starts another row")
        .excludes("--data");
    predict.add_option("--top", arguments_.top, "The classes to list, or 0 for all; by default 5");
    CLI::App& evaluate = WithJson(WithModel(
        Remote("eval runs/films --data test.csv", "Print the loss and the metrics", Evaluate)));
    evaluate.get_option("--data")->required();
  }

  CLI::App& WithModel(CLI::App& app) {
    app.add_option("model", arguments_.source, "The folder of a model")->required();
    app.add_option("--data", arguments_.data, "Files or patterns, or - for standard input");
    app.add_flag("--generate", arguments_.generate, "Have a decoder write its own text");
    app.add_option("--max-tokens", arguments_.max_tokens,
                   "Of such a text; by default as many as the longest in training had")
        ->needs("--generate");
    app.add_option("--ranks", arguments_.job.ranks, "By default 1, or more if it does not fit");
    app.add_option("--mesh", arguments_.job.mesh, "Such as data=2,model=2");
    Repeated(app, "--set", arguments_.job.settings, "Such as data.max_bad_rows=10");
    app.add_flag("--on-cluster", arguments_.on_cluster, "Run it on the cluster, not on this host");
    return app;
  }

  void AddJobCommands() {
    group_ = "Jobs on a cluster";
    CLI::App& submit = WithJob(Remote("submit job.yaml --ranks 8 --label team=ads --wait",
                                      "Upload and queue a job, and print its id", Submit));
    submit.get_option("job")->required(false);
    submit.add_flag("--wait", arguments_.wait, "Follow the job until it has ended");
    submit
        .add_option(
            "--resume", arguments_.id,
            "Go on from the newest checkpoint of this ended job; by default with its job file")
        ->check(CLI::PositiveNumber);
    Repeated(submit, "--label", arguments_.labels, "NAME=VALUE, beside the job's own");
    submit.add_flag("--upload", arguments_.upload,
                    "Also upload files that the cluster seems able to read");
    submit.add_option("--request-id", arguments_.request_id,
                      "If you have submitted this job with this one, print its id instead");
    CLI::App& jobs = WithJson(Remote("jobs --owner ada --state queued --label team=ads",
                                     "List jobs, newest first", Jobs));
    jobs.add_option("--owner", arguments_.owner, "Only those of this account");
    Repeated(jobs, "--state", arguments_.states, "Only those in this state");
    Repeated(jobs, "--label", arguments_.labels, "Only those with NAME=VALUE, or with NAME");
    WithJson(WithId(Remote("status 7", "Show a job's state and layout, or why it waits", Status)));
    WithId(Remote("watch 7", "Draw a job's loss and each rank's time, live", Watch))
        .add_flag("--once", arguments_.once, "Draw one picture");
    WithId(Remote("wait 7", "Follow a job until it has ended; fails if the job does", Wait));
    CLI::App& logs = WithId(Remote("logs 7 -f --rank 3", "Print the history of a job", Logs));
    logs.add_option("--rank", arguments_.rank, "Print the output of this rank instead");
    logs.add_flag("-f,--follow", arguments_.follow,
                  "Go on until the job has ended, through restarts");
    WithId(Remote("download 7 --out films", "Fetch a job's model and metrics", Download))
        .add_option("--out", arguments_.out, "A new or empty folder; by default job-ID");
    WithId(Remote("cancel 7", "End a job", Cancel));
    WithId(Remote("pause 7", "Have a job save a checkpoint and give up its slots", Pause));
    WithId(Remote("resume 7", "Queue a paused job again", Resume));
    WithId(Remote("checkpoint 7", "Have a running job save a checkpoint", Checkpoint));
    WithId(Remote("share 7 ada grace", "Set who else may read a job", Share))
        .add_option("accounts", arguments_.names,
                    "All of them; '*' for everyone, and none for nobody");
    WithId(
        Remote("delete 7", "Remove an ended job with its model, checkpoints and uploads", Delete));
  }

  void AddClusterCommands() {
    group_ = "The cluster";
    CLI::App& init = Add("init secrets --host head.example.com --storage /mnt/gradmesh",
                         "Make a cluster's CA, certificates, tokens and config files", Init);
    init.add_option("folder", arguments_.out, "A new or empty folder")->required();
    Repeated(init, "--host", arguments_.hosts, "A name or an address of the coordinator")
        .required();
    init.add_option("--storage", arguments_.storage, "The folder that all hosts mount")->required();
    Repeated(init, "--allow-root", arguments_.roots, "A folder in which jobs may read");
    WithJson(Remote("workers", "List the workers and their slots", Workers));
    WithName(Remote("drain gpu-7", "Move all jobs off a worker, and give it no more", Drain),
             "The worker's")
        .add_flag("--undo", arguments_.undo, "Give it work again");
    WithJson(Remote("accounts", "List the accounts and the ids of their tokens", Accounts));
    CLI::App& account = WithJson(
        WithName(Remote("account ada --share 2 --quota 16", "Make or change an account", Account),
                 "The account's"));
    account.add_option("--role", arguments_.role, "user, admin or worker; at first user");
    account.add_option("--share", arguments_.share, "Its weight among those that wait; at first 1");
    account.add_option("--quota", arguments_.quota,
                       "The most slots that it holds; at first 0, for no limit");
    account.add_option("--max-priority", arguments_.max_priority,
                       "The highest of its jobs; at first 0");
    WithName(Remote("token ada --out for-ada", "Make a token for an account, and print it", Token),
             "The account's")
        .add_option("--out", arguments_.out, "Write a folder with all that a client needs instead");
    Remote("revoke 3fa85f64b2c1", "End a token", Revoke)
        .add_option("id", arguments_.name, "As gradmesh accounts shows it")
        ->required();
  }

  // The example starts with the command's name.
  CLI::App& Add(const std::string& example, const std::string& purpose, Command command) {
    return *app_.add_subcommand(example.substr(0, example.find(' ')), purpose)
                ->group(group_)
                ->footer("Example: gradmesh " + example)
                ->callback([this, command] { chosen_ = command; });
  }

  CLI::App& Remote(const std::string& example, const std::string& purpose, Command command) {
    CLI::App& app = Add(example, purpose, command);
    AddConfigOption(app, DefaultConfig());
    AddEndpointOptions(app, arguments_.coordinator);
    return app;
  }

  static CLI::Option& Repeated(CLI::App& app, const std::string& name,
                               std::vector<std::string>& values, const std::string& help) {
    return *app.add_option(name, values, help + "; may be repeated")->allow_extra_args(false);
  }

  CLI::App& WithJob(CLI::App& app) {
    JobOptions& job = arguments_.job;
    app.add_option("job", job.path, "A YAML or JSON job file")->required();
    app.add_option("--ranks", job.ranks, "The number of ranks");
    app.add_option("--mesh", job.mesh, "Such as data=2,model=2; replaces the job's mesh and ranks");
    Repeated(app, "--set", job.settings, "Such as train.epochs=1");
    app.add_flag("--profile", job.profile, "Trace some steps of all ranks, into profile.json");
    return app;
  }

  CLI::App& WithId(CLI::App& app) {
    app.add_option("id", arguments_.id, "The job's id")->required();
    return app;
  }

  CLI::App& WithName(CLI::App& app, const std::string& whose) {
    app.add_option("name", arguments_.name, whose + " name")->required();
    return app;
  }

  CLI::App& WithSource(CLI::App& app) {
    app.add_option("source", arguments_.source, "A job's folder or id")->required();
    return app;
  }

  CLI::App& WithJson(CLI::App& app) {
    app.add_flag("--json", arguments_.json, "Print JSON");
    return app;
  }

  CLI::App app_{"Trains one job on any mesh, with the same numbers.", "gradmesh"};
  std::string group_;
  Arguments arguments_;
  Command chosen_ = nullptr;
};

}  // namespace
}  // namespace gradmesh::cli

int main(int argc, char** argv) { gradmesh::cli::CommandLine().Main(argc, argv); }

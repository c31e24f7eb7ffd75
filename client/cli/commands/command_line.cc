// Defines every command of `gradmesh` with its flags and help. To add a command, declare its
// function in commands.h, and add it to one of the groups here.

#include "client/cli/commands/command_line.h"

#include <cstdlib>

#include "absl/log/globals.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/help.h"
#include "client/cli/display/streams.h"
#include "common/base/status.h"
#include "common/storage/paths.h"
#include "common/system/process/program.h"

namespace gradmesh::cli {
namespace {

constexpr char kAboutGradmesh[] =
    "gradmesh trains a model on one or many CPUs or GPUs. A job file names the data, the model "
    "and the optimizer; gradmesh chooses how to shard the work, and the results do not depend on "
    "that choice, up to rounding.";

constexpr char kWhereToStart[] = R"(Where to start:
  gradmesh demo                               See a model train, with no files of yours
  gradmesh new flats.csv --label price        Write job.yaml for your data
  gradmesh run job.yaml                       Train it on this host
  gradmesh predict runs/flats --data new.csv  Use the trained model

Run gradmesh COMMAND --help for a command's flags and an example.)";

// The help of one command.
struct CommandHelp {
  // A command line without "gradmesh", whose first word is the command's name.
  std::string example;
  // One line, for the list of commands.
  std::string summary;
  // A paragraph that only the command's own --help shows.
  std::string details;
};

std::string DefaultConfig() {
  const char* const folder = std::getenv("XDG_CONFIG_HOME");
  const char* const home = std::getenv("HOME");
  return absl::StrCat(folder != nullptr && *folder != '\0'
                          ? folder
                          : absl::StrCat(home == nullptr ? "" : home, "/.config"),
                      "/gradmesh/client.toml");
}

// The errors do not quote a URL, so they say which argument is meant.
absl::Status CheckPaths(const Arguments& arguments, bool writes_secrets) {
  using Paths = std::pair<std::string, std::vector<std::string>>;
  for (const auto& [name, paths] :
       {Paths("the output", {arguments.out}), Paths("the folder to read", {arguments.source}),
        Paths("the job file", {arguments.job.path}), Paths("the data", arguments.data),
        Paths("--storage", {arguments.storage})}) {
    for (const std::string& path : paths) GM_RETURN_IF_ERROR(Annotate(name, CheckPath(path)));
  }
  return writes_secrets ? CheckIsNoUrl(arguments.out) : absl::OkStatus();
}

// Adds a flag that takes a value. `usage` is the flag as the help shows it, such as "--out DIR".
template <typename Value>
CLI::Option& AddValue(CLI::App& app, std::string_view usage, Value& value,
                      const std::string& help) {
  const std::pair<std::string, std::string> words = absl::StrSplit(usage, ' ');
  return *app.add_option(words.first, value, help)->option_text(words.second);
}

// Adds a flag that takes one value each time that it is given.
CLI::Option& AddRepeated(CLI::App& app, std::string_view usage, std::vector<std::string>& values,
                         const std::string& help) {
  return *AddValue(app, usage, values, help + ". May be repeated").allow_extra_args(false);
}

// Makes a flag of AddValue required, and says so in the help.
void Require(CLI::Option& option) {
  option.required()->option_text(option.get_option_text() + " REQUIRED");
}

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    // A command inherits the formatter when it is added.
    app_.formatter(NewHelpFormatter());
    app_.footer(kWhereToStart);

    group_ = "Get started";
    AddFirstSteps();
    group_ = "Train on this host";
    AddTrainingCommands();
    group_ = "Use a trained model or its checkpoints";
    AddInferenceCommands();
    AddCheckpointCommands();
    group_ = "Train on a cluster";
    AddSubmitCommand();
    AddJobViewingCommands();
    AddJobControlCommands();
    group_ = "Administer a cluster";
    AddClusterCommands();
    AddAccountCommands();
    group_ = "";  // The help hides a command that has no group.
    AddInternalCommands();
  }

  [[noreturn]] void Main(int argc, char** argv) {
    const std::string_view first_word = argc > 1 ? argv[1] : "";
    app_.failure_message([first_word](const CLI::App* app, const CLI::Error& error) {
      return ExplainParseError(*app, first_word, error);
    });
    StartProgram(app_, argc, argv);
    absl::Status status = CheckPaths(arguments_, chosen_ == Init || chosen_ == Token);
    if (status.ok()) status = chosen_(arguments_);
    EndProgram(app_, status);
  }

 private:
  using Command = absl::Status (*)(const Arguments&);

  void AddFirstSteps() {
    CLI::App& demo =
        Add(Demo, {"demo", "Train a small recommender on made-up data, and predict with it",
                   "The demo needs no files and no network. It leaves its data, its job file and "
                   "the model in one folder, for you to read and change."});
    AddValue(demo, "--out DIR", arguments_.out,
             "A new or empty folder for the demo's files; by default gradmesh-demo");

    CLI::App& draft =
        Add(New, {"new train.csv --label price", "Write a job file that suits your data",
                  "This reads the data, guesses which columns are numbers, categories, text, "
                  "images or sounds, and "
                  "writes a commented job with a small model, ready for gradmesh run."});
    draft.add_option("data", arguments_.data, "The training data: files, folders or glob patterns")
        ->required();
    AddValue(draft, "--label COLUMN", arguments_.label,
             "The column that the model learns to predict; by default label, which in a folder of "
             "images or sounds is the subfolder");
    AddValue(draft, "--columns A,B,C", arguments_.columns,
             "Names for the columns of a file that has no header line")
        .delimiter(',')
        ->allow_extra_args(false);
    AddValue(draft, "--task classify|regress", arguments_.task,
             "Whether the label is a class or a quantity; by default guessed from its values")
        .check(CLI::IsMember({"classify", "regress"}));
    AddRepeated(draft, "--set PATH=VALUE", arguments_.job.settings,
                "Set a key of the job's data section, such as data.eval=test.csv");
    AddValue(draft, "--out FILE", arguments_.out,
             "The job file to create, or - for standard output; by default job.yaml");

    CLI::App& doctor = AddRemote(
        Doctor, {"doctor --on-cluster", "Check that this host, or a cluster, is ready to train",
                 "This checks GPUs, MPI, disk space, shared memory and limits, and then times an "
                 "all-reduce in a short trial job. Each fault comes with a remedy."});
    doctor.add_flag("--on-cluster", arguments_.on_cluster,
                    "Check every worker of the cluster instead of this host");
    AddValue(doctor, "--ranks N", arguments_.job.ranks,
             "How many processes the trial job has. By default one for each free GPU, or without "
             "GPUs for each free slot, and on this host at most 8")
        .check(CLI::Range(1, 4096));
  }

  void AddTrainingCommands() {
    CLI::App& run = WithJob(
        Add(Run, {"run job.yaml --ranks 2 --set train.epochs=1", "Train a job on this host",
                  "This starts the training processes itself, as torchrun does, and needs no "
                  "cluster. Ctrl-C saves a checkpoint and stops; a second Ctrl-C stops at once."}));
    AddValue(run, "--out DIR", arguments_.out,
             "The folder or s3:// URL for the model, checkpoints, metrics and logs; by default "
             "runs/NAME, with the job's name");
    run.add_flag("--resume", arguments_.resume,
                 "Continue from the newest checkpoint in the run's folder, if there is one. The "
                 "ranks and the mesh may differ from before");
    run.add_flag("--json", arguments_.json,
                 "Instead of a progress bar, print the job's status as a line of JSON whenever it "
                 "changes");

    CLI::App& check = WithJson(WithJob(Add(
        Check,
        {"check job.yaml --ranks 64", "Show a job's shapes, sharding and memory, without training",
         "This reads the data and plans the job as run would, but allocates no weights, so you "
         "can try more ranks than you have. It shows which variables are data parallel (DDP), "
         "fully sharded (FSDP), tensor parallel or embedding tables, and why."})));
    check.add_flag("--print-spec", arguments_.print_spec,
                   "Only print the job, as JSON, with all its defaults filled in");
  }

  void AddInferenceCommands() {
    CLI::App& predict = WithModel(AddRemote(
        Predict, {"predict runs/films --data new.csv", "Run inference on new rows",
                  "This prints one line of JSON for each row, in order. The rows need only the "
                  "columns that the model reads, and are preprocessed as in training."}));
    AddRepeated(predict, "--input COLUMN=VALUE", arguments_.inputs,
                "Give one value of a row here, instead of a data file. Naming a column again "
                "starts the next row")
        .excludes("--data");
    AddValue(predict, "--top N", arguments_.top,
             "How many of the likeliest classes to list, or 0 for all; by default 5");
    AddValue(predict, "--out FILE", arguments_.out,
             "A new file or s3:// URL for the lines, instead of standard output. It appears only "
             "once it is complete");

    CLI::App& evaluate = WithJson(WithModel(AddRemote(
        Evaluate,
        {"eval runs/films --data test.csv", "Compute a model's loss and metrics on labelled rows",
         "The figures are computed as in the evaluations during training."})));
    Require(*evaluate.get_option("--data"));
  }

  void AddCheckpointCommands() {
    CLI::App& checkpoints = WithJson(WithSource(AddRemote(
        Checkpoints, {"checkpoints runs/films", "List a job's checkpoints, and verify them",
                      "The exit status is 1 if a checkpoint is damaged."})));
    checkpoints.add_flag("--quick", arguments_.quick,
                         "Check only the sizes of the files, and not their checksums");

    CLI::App& exporter = WithSource(AddRemote(
        Export, {"export runs/films --step best --out best", "Turn a checkpoint into a model",
                 "This writes the checkpoint's weights as safetensors, without the optimizer "
                 "state, in a folder that predict and eval can use."}));
    AddValue(exporter, "--step N|best", arguments_.step,
             "The step of the checkpoint to export, or best for the best evaluation; by default "
             "the newest");
    Require(AddValue(exporter, "--out DIR", arguments_.out, "The folder to write the model into"));
  }

  void AddSubmitCommand() {
    CLI::App& submit = WithJob(AddRemote(
        Submit, {"submit job.yaml --ranks 8 --label team=ads --wait",
                 "Queue a job on a cluster, and print its id",
                 "This uploads those of the job's files that the cluster cannot read. The other "
                 "commands, such as watch and download, take the id."}));
    submit.get_option("job")->required(false);
    submit.add_flag("--wait", arguments_.wait,
                    "Show the job's progress until it ends, and fail if the job fails");
    AddValue(submit, "--resume ID", arguments_.id,
             "Continue from the newest checkpoint of this job, which must have ended. With no job "
             "file, its settings are used again")
        .check(CLI::PositiveNumber);
    AddRepeated(submit, "--label NAME=VALUE", arguments_.labels,
                "Tag the job, so that gradmesh jobs can find it by the tag");
    submit.add_flag(
        "--upload", arguments_.upload,
        "Upload all of the job's files, even those that the cluster seems able to read");
    AddValue(submit, "--request-id KEY", arguments_.request_id,
             "An idempotency key for scripts that retry: submitting the same job with the same key "
             "prints the first id, and queues nothing");
  }

  void AddJobViewingCommands() {
    CLI::App& jobs = WithJson(AddRemote(Jobs, {"jobs --owner ada --state queued --label team=ads",
                                               "List the cluster's jobs, newest first"}));
    AddValue(jobs, "--owner ACCOUNT", arguments_.owner,
             "List only the jobs that this account submitted");
    AddRepeated(jobs, "--state STATE", arguments_.states,
                "List only jobs that are queued, preparing, running, paused, succeeded, failed or "
                "cancelled");
    AddRepeated(jobs, "--label NAME[=VALUE]", arguments_.labels,
                "List only jobs that have this label, with this value if one is given");

    WithJson(WithId(AddRemote(
        Status, {"status 7", "Show a job's state, progress and sharding, or why it waits"})));
    WithId(AddRemote(Watch, {"watch 7", "Draw a job's loss curve and where each rank's time goes",
                             "The charts are updated until the job ends. Ctrl-C leaves the job "
                             "running."}))
        .add_flag("--once", arguments_.once, "Draw the charts one time, and exit");
    WithId(AddRemote(Wait, {"wait 7", "Show a job's progress until it ends",
                            "The exit status is 0 only if the job succeeds. Ctrl-C leaves the job "
                            "running."}));

    CLI::App& logs = WithId(AddRemote(
        Logs, {"logs 7 -f --rank 3", "Print a job's log of events, or the output of one rank",
               "The log tells when the job was queued, started, restarted and ended, and why."}));
    AddValue(logs, "--rank R", arguments_.rank,
             "Print instead what this rank, counted from 0, has written since it last started");
    logs.add_flag("-f,--follow", arguments_.follow,
                  "Keep printing new lines, across restarts, until the job ends");

    CLI::App& download =
        WithId(AddRemote(Download, {"download 7 --out films",
                                    "Copy a finished job's model and metrics to this host"}));
    AddValue(download, "--out DIR", arguments_.out,
             "A new or empty folder for the files; by default job-ID");
  }

  void AddJobControlCommands() {
    WithId(AddRemote(Cancel, {"cancel 7", "End a job for good",
                              "The job's folder and checkpoints stay until it is deleted."}));
    WithId(AddRemote(Pause, {"pause 7", "Stop a job at a checkpoint, until it is resumed",
                             "The job saves a checkpoint and frees its slots and GPUs for other "
                             "jobs. The command returns once it has stopped."}));
    WithId(AddRemote(Resume, {"resume 7", "Put a paused job back in the queue",
                              "The job continues from its newest checkpoint. To continue a job "
                              "that has ended, use submit --resume."}));
    WithId(AddRemote(Checkpoint, {"checkpoint 7", "Make a running job save a checkpoint now",
                                  "The command waits for the checkpoint, and prints its folder. "
                                  "The job keeps training."}));
    WithId(AddRemote(Share, {"share 7 ada grace", "Set which other accounts may read a job",
                             "They can then read its settings, logs, metrics, model and "
                             "checkpoints. The list replaces the one before."}))
        .add_option(
            "accounts", arguments_.names,
            "The accounts that may read the job: '*' for everyone, or none to stop sharing");
    WithId(AddRemote(Delete,
                     {"delete 7", "Remove an ended job with its model, checkpoints and uploads",
                      "This cannot be undone, so download the model first."}));
  }

  void AddClusterCommands() {
    CLI::App& init = Add(
        Init, {"init secrets --host head.example.com --storage /mnt/gradmesh",
               "Create the certificates, tokens and config files of a new cluster",
               "A cluster is one coordinator, which queues and plans jobs, and a worker on each "
               "host, which runs them. This writes their files, and prints how to start them."});
    init.add_option("folder", arguments_.out, "A new or empty folder to write the files into")
        ->required();
    Require(AddRepeated(init, "--host NAME", arguments_.hosts,
                        "A DNS name or IP address of the coordinator, for its certificate. Clients "
                        "and workers connect to the first"));
    Require(AddValue(init, "--storage DIR", arguments_.storage,
                     "The place for jobs' models and checkpoints: a folder that every host mounts "
                     "at this path, or s3://BUCKET/FOLDER"));
    AddRepeated(init, "--allow-root DIR", arguments_.roots,
                "A folder on the cluster, or an s3:// URL, whose files jobs may read in place");

    WithJson(AddRemote(Workers, {"workers", "List the cluster's workers, with their slots and GPUs",
                                 "A slot is room for one rank: a GPU, or some CPU cores."}));

    CLI::App& drain = AddRemote(
        Drain, {"drain gpu-7", "Move all jobs off a worker, and give it no new ones",
                "Its jobs save a checkpoint and return to the queue. The command returns once the "
                "worker is idle."});
    drain.add_option("name", arguments_.name, "The worker's name, as gradmesh workers lists it")
        ->required();
    drain.add_flag("--undo", arguments_.undo, "Let a drained worker take jobs again");

    CLI::App& backup = AddRemote(
        Backup, {"backup --out coordinator-backup.db", "Copy the coordinator's database",
                 "Jobs keep running. The copy has the jobs' records, but not their files or the "
                 "accounts. Only administrators may make one."});
    Require(AddValue(backup, "--out SQLITE_FILE", arguments_.out,
                     "The file to write, which only you can read"));
  }

  void AddAccountCommands() {
    WithJson(AddRemote(Accounts, {"accounts", "List the accounts and the ids of their tokens"}));

    CLI::App& account = WithJson(AddRemote(
        Account, {"account ada --share 2 --quota 16", "Create an account, or change one",
                  "Settings that you leave out stay as they are. To let someone use the account, "
                  "create a token for it with gradmesh token."}));
    account.add_option("name", arguments_.name, "The account to create or change")->required();
    AddValue(
        account, "--role ROLE", arguments_.role,
        "What the account may do: user (run its own jobs), admin (manage all jobs, workers and "
        "accounts) or worker (join as a worker). A new account is a user");
    AddValue(account, "--share WEIGHT", arguments_.share,
             "The account's weight in fair-share scheduling, when jobs compete for slots; 1 for a "
             "new account");
    AddValue(account, "--quota SLOTS", arguments_.quota,
             "The most ranks that the account's jobs may run at once, or 0 for no limit, as for a "
             "new account");
    AddValue(account, "--max-priority N", arguments_.max_priority,
             "The highest resources.priority that the account's jobs may ask for; 0 for a new "
             "account");

    CLI::App& token = AddRemote(
        Token, {"token ada --out for-ada", "Create an access token for an account, and print it",
                "The cluster keeps only a hash of the token, so it cannot be shown again."});
    token.add_option("name", arguments_.name, "The account that the token gives access to")
        ->required();
    AddValue(token, "--out DIR", arguments_.out,
             "Instead of printing the token, write it into this new folder with the CA certificate "
             "and a config file. Its user copies the folder to ~/.config/gradmesh");

    AddRemote(Revoke, {"revoke 3fa85f64b2c1", "Make an access token invalid at once",
                       "The account's jobs keep running. Workers that use the token exit."})
        .add_option("id", arguments_.name, "The token's id, as gradmesh accounts lists it")
        ->required();
  }

  void AddInternalCommands() {
    CLI::App& extract =
        Add(Extract, {"extract job.json", "Convert data files to Arrow for the Python client",
                      "This command is internal, and is not meant to be run by hand."});
    extract
        .add_option("job", arguments_.job.path, "The request that the Python client has written")
        ->required();
    extract.add_flag("--files", arguments_.lists_files,
                     "List the images and sounds that the data files name instead");
  }

  // Adds a command to the current group.
  CLI::App& Add(Command command, const CommandHelp& help) {
    const std::string name = help.example.substr(0, help.example.find(' '));
    const std::string description =
        help.details.empty() ? help.summary : absl::StrCat(help.summary, "\n\n", help.details);
    return *app_.add_subcommand(name, description)
                ->group(group_)
                ->footer("Example: gradmesh " + help.example)
                ->callback([this, command] { chosen_ = command; });
  }

  // Adds a command that may call a cluster, with the flags that say how to reach it.
  CLI::App& AddRemote(Command command, const CommandHelp& help) {
    CLI::App& app = Add(command, help);
    const std::string usual_group = app.option_defaults()->get_group();
    app.option_defaults()->group("CONNECTING TO A CLUSTER");
    AddConfigOption(app, DefaultConfig());
    AddEndpointOptions(app, arguments_.coordinator);
    app.option_defaults()->group(usual_group);
    return app;
  }

  // Each With function adds arguments that several commands share, and returns the command.

  CLI::App& WithJob(CLI::App& app) {
    JobOptions& job = arguments_.job;
    app.add_option("job", job.path,
                   "A YAML or JSON file that describes the data, the model and the training; "
                   "gradmesh new writes one")
        ->required();
    AddValue(app, "--ranks N", job.ranks,
             "How many processes train together, each on a GPU or on some CPU cores: PyTorch's "
             "world size. They divide each batch, whose size stays the same. By default the job's "
             "resources.ranks, or the size of its mesh, or 1");
    AddValue(app, "--mesh AXIS=N,...", job.mesh,
             "Arrange the ranks in a device mesh, such as data=2,model=2 for four ranks. Tensor "
             "parallelism runs along the axis model. This replaces the job's mesh and ranks");
    AddRepeated(app, "--set PATH=VALUE", job.settings,
                "Override a key of the job file with a YAML value, such as train.epochs=1");
    app.add_flag("--profile", job.profile,
                 "Record a trace of a few steps on every rank into profile.json, which "
                 "ui.perfetto.dev opens");
    return app;
  }

  CLI::App& WithModel(CLI::App& app) {
    JobOptions& job = arguments_.job;
    app.add_option("model", arguments_.source,
                   "The folder of a trained model, as run, download or export wrote it")
        ->required();
    AddValue(app, "--data FILE...", arguments_.data,
             "The rows to read: files, glob patterns, or - for standard input");
    app.add_flag("--generate", arguments_.generate,
                 "Decode greedily: feed a sequence model its own likeliest token until it gives "
                 "the end token");
    AddValue(app, "--max-tokens N", arguments_.max_tokens,
             "With --generate, the most tokens to generate for a row; by default as many as the "
             "longest text in training had")
        .needs("--generate");
    AddValue(app, "--ranks N", job.ranks,
             "How many processes share the model and the rows. By default 1, doubled until the "
             "model fits in memory");
    AddValue(app, "--mesh AXIS=N,...", job.mesh,
             "Arrange the ranks in a device mesh, such as data=2,model=2. It need not be the mesh "
             "of training");
    AddRepeated(app, "--set PATH=VALUE", job.settings,
                "Override a key of the model's job, such as train.batch_size=1024 or "
                "data.max_bad_rows=10");
    app.add_flag("--on-cluster", arguments_.on_cluster,
                 "Run as a job on the cluster instead of on this host");
    return app;
  }

  CLI::App& WithId(CLI::App& app) {
    app.add_option("id", arguments_.id, "The job's id, as submit printed it and jobs lists it")
        ->required();
    return app;
  }

  CLI::App& WithSource(CLI::App& app) {
    app.add_option("source", arguments_.source,
                   "A job's folder, such as runs/films or s3://bucket/films, or the id of a job on "
                   "a cluster")
        ->required();
    return app;
  }

  CLI::App& WithJson(CLI::App& app) {
    app.add_flag("--json", arguments_.json, "Print JSON for scripts, instead of text for people");
    return app;
  }

  CLI::App app_{kAboutGradmesh, "gradmesh"};
  std::string group_;  // The heading under which the help lists the commands that are added next.
  Arguments arguments_;
  Command chosen_ = nullptr;
};

}  // namespace

void RunCommandLine(int argc, char** argv) {
  OpenMissingStreams();
  // Without this, gRPC's notes on closed connections would appear among the messages to the user.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kWarning);
  CommandLine().Main(argc, argv);
}

}  // namespace gradmesh::cli

// `gradmesh predict` and `gradmesh eval`. Both derive an inference job from a trained model's
// folder, and run it on a private cluster on this host, or on a shared one.

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "absl/strings/str_split.h"
#include "client/cli/commands/commands.h"
#include "client/cli/display/reporting.h"
#include "client/cli/job/model_changes.h"
#include "client/cli/local/buckets.h"
#include "client/cli/local/empty_folder.h"
#include "client/cli/local/local_cluster.h"
#include "client/cli/rpc/transfers.h"
#include "common/base/text.h"
#include "common/checkpoint/trained_model.h"
#include "common/job/media.h"
#include "common/storage/job_files.h"
#include "common/system/process/stop_signals.h"
#include "nlohmann/json.hpp"

namespace gradmesh::cli {
namespace {

// A model that does not fit is retried on up to this many ranks, as many as a large host has GPUs.
constexpr int kMostRanksTried = 16;

std::string Canonical(const std::string& path) {
  if (IsUrl(path)) return NormalPath(path);
  std::error_code error;
  return std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
}

bool IsColumnOfFiles(const v1::DataSpec& data, const std::string& column) {
  return std::ranges::any_of(data.features(), [&](const auto& entry) {
    return IsMedia(entry.second) && entry.second.column() == column;
  });
}

// Turns the values of --input into JSON Lines. A repeated column starts the next row.
absl::StatusOr<std::string> JsonLinesOf(const std::vector<std::string>& cells,
                                        const v1::DataSpec& data) {
  std::vector<nlohmann::json> rows(1);
  for (const std::string& cell : cells) {
    if (cell.find('=') == std::string::npos || !IsUtf8(cell)) {
      return BadInput("--input ", Quoted(cell), ": expected COLUMN=VALUE, in UTF-8");
    }
    std::pair<std::string, std::string> parts = absl::StrSplit(cell, absl::MaxSplits('=', 1));
    // A relative path would start in the folder of the file that these rows are written to.
    if (IsColumnOfFiles(data, parts.first) && CheckPath(parts.second).ok()) {
      parts.second = AbsolutePath(parts.second);
      if (!IsUtf8(parts.second)) {
        return BadInput("the path ", Quoted(parts.second), " is not UTF-8");
      }
    }
    if (rows.back().contains(parts.first)) rows.emplace_back();
    rows.back()[parts.first] = parts.second;
  }
  std::string lines;
  for (const nlohmann::json& row : rows) absl::StrAppend(&lines, row.dump(), "\n");
  return lines;
}

absl::Status CopyPipe(const std::string& path, const std::string& copy) {
  std::ifstream named;
  if (path != "-") named.open(path, std::ios::binary);
  std::istream& pipe = path == "-" ? std::cin : named;
  if (!pipe) return BadInput("cannot open ", Quoted(path));
  std::ofstream file(copy, std::ios::binary);
  std::copy(std::istreambuf_iterator(pipe), {}, std::ostreambuf_iterator(file));
  return file.flush() ? absl::OkStatus()
                      : absl::UnavailableError("cannot copy the piped rows to " + copy);
}

// Adds the rows to read to `data`. Rows from --input or a pipe are first written to a file in
// `scratch`. Returns whether there are such files, whose prepared data is not worth caching.
absl::StatusOr<bool> AddRows(const Arguments& arguments, const std::string& scratch,
                             v1::DataSpec& data) {
  if (!arguments.inputs.empty()) {
    GM_ASSIGN_OR_RETURN(const std::string lines, JsonLinesOf(arguments.inputs, data));
    data.add_train(JoinPath(scratch, "input"));
    data.set_format("jsonl");
    data.set_decimal(".");
    GM_RETURN_IF_ERROR(WriteFile(LocalFileSystem(), data.train(0), lines));
    return true;
  }
  if (arguments.data.empty()) {
    return BadInput("give the rows to read, with --data FILE or --input COLUMN=VALUE");
  }
  bool has_copies = false;
  for (const std::string& path : arguments.data) {
    if (!IsUtf8(path)) return BadInput("the path ", Quoted(path), " is not UTF-8");
    std::error_code error;
    if (path != "-" && !std::filesystem::is_fifo(path, error)) {
      data.add_train(Canonical(path));
      continue;
    }
    // A pipe can be read only once, and perhaps only by this process.
    const std::string name = path == "-" ? "stdin" : FileName(path);
    data.add_train(JoinPath(scratch, absl::StrCat(data.train_size() + 1, "-", name)));
    GM_RETURN_IF_ERROR(CopyPipe(path, *data.train().rbegin()));
    has_copies = true;
  }
  return has_copies;
}

// Begins the file of --out, so that one which cannot be written is refused before the job runs.
// Without that flag, the result is null.
absl::StatusOr<std::unique_ptr<Writer>> BeginOutput(const std::string& path) {
  if (path.empty()) return nullptr;
  if (path.ends_with('/')) return BadInput("--out names the folder ", path, "; give it a file");
  GM_RETURN_IF_ERROR(CheckIsNewFile(path));
  return AsBadInput(AnyFileSystem().Create(path, /*expected_bytes=*/0));
}

absl::Status SavePredictions(const Client& client, int64_t id, const std::string& path,
                             Writer& out) {
  const auto append = [&](std::string_view lines) {
    GM_RETURN_IF_ERROR(InterruptionBySignal());
    return out.Append(lines);
  };
  GM_RETURN_IF_ERROR(client.ReadFile(id, std::string(job_files::kPredictions), 0, append).status());
  GM_RETURN_IF_ERROR(CheckIsNewFile(path));
  return out.Commit();
}

absl::Status PrintResult(const Client& client, const v1::Job& job, bool as_json) {
  if (job.state() != v1::Job::SUCCEEDED) return PrintEnding(job, "");
  if (job.spec().apply().task() == "predict") {
    const auto print = [](std::string_view lines) {
      return std::cout << lines << std::flush ? absl::OkStatus()
                                              : absl::UnavailableError("cannot print the result");
    };
    const auto read = client.ReadFile(job.id(), std::string(job_files::kPredictions), 0, print);
    // The end of the program reports a failed write.
    return std::cout ? read.status() : absl::OkStatus();
  }
  if (!as_json) return PrintEnding(job, "");
  nlohmann::ordered_json metrics;
  for (const v1::EvalRecord& evaluation : job.progress().evaluations()) {
    for (const v1::EvalRecord::Entry& entry : evaluation.metrics()) {
      metrics[entry.name()] = entry.value();
    }
  }
  std::cout << metrics.dump() << '\n';
  return absl::OkStatus();
}

absl::Status RunJob(const Arguments& arguments, const Client& client,
                    const v1::SubmitJobRequest& request, Writer* out,
                    absl::FunctionRef<absl::Status()> interruption) {
  GM_ASSIGN_OR_RETURN(const v1::Job submitted, client.Call(&Api::SubmitJob, request));
  const absl::StatusOr<v1::Job> job = Follow(client, submitted.id(), interruption);
  if (job.ok() && job->state() == v1::Job::SUCCEEDED && out != nullptr) {
    return SavePredictions(client, job->id(), arguments.out, *out);
  }
  if (job.ok()) return PrintResult(client, *job, arguments.json);
  client.CallWithId(&Api::CancelJob, submitted.id()).IgnoreError();
  return job.status();
}

absl::Status RunOnCluster(const Arguments& arguments, v1::SubmitJobRequest request, Writer* out) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  GM_RETURN_IF_ERROR(UploadFiles(client, /*all=*/false, request));
  return RunJob(arguments, client, request, out, InterruptionBySignal);
}

absl::Status RunHere(const Arguments& arguments, const v1::SubmitJobRequest& request, Writer* out,
                     bool has_temporary_rows) {
  GM_RETURN_IF_ERROR(CheckBucketsOf(request.spec()));
  GM_ASSIGN_OR_RETURN(const auto cluster,
                      LocalCluster::Start(request.spec().resources().ranks(), "",
                                          /*keeps_prepared_data=*/!has_temporary_rows));
  return RunJob(arguments, Client(Endpoint{cluster->address()}), request, out,
                [&] { return cluster->Interruption(); });
}

absl::Status RunInference(const Arguments& arguments, const std::string& task) {
  const std::string folder = Canonical(arguments.source);
  if (!IsUtf8(folder)) return BadInput("the path ", Quoted(folder), " is not UTF-8");
  GM_RETURN_IF_ERROR(CheckBucket(folder));
  GM_ASSIGN_OR_RETURN(const v1::ModelManifest manifest,
                      checkpoint::ReadModelManifest(AnyFileSystem(), folder));
  v1::JobSpec spec = checkpoint::JobToApply(manifest, folder);
  v1::ApplySpec& apply = *spec.mutable_apply();
  apply.set_task(task);
  apply.set_generate(arguments.generate);
  if (arguments.max_tokens) apply.set_max_tokens(*arguments.max_tokens);
  if (arguments.top) apply.set_top(*arguments.top);
  GM_ASSIGN_OR_RETURN(const auto scratch, ScratchDirectory::Create());
  GM_ASSIGN_OR_RETURN(const bool has_temporary_rows,
                      AddRows(arguments, scratch->path(), *spec.mutable_data()));
  GM_ASSIGN_OR_RETURN(JobFile file, JobFile::Parse(ToJson(spec, /*on_one_line=*/true), task));
  GM_ASSIGN_OR_RETURN(const LoadedJob original, ChangeJob(file, {}));
  GM_ASSIGN_OR_RETURN(const LoadedJob loaded, ChangeJob(std::move(file), arguments.job));
  GM_RETURN_IF_ERROR(
      loaded.file.Locate(CheckChangesTakeEffect(original.file.spec(), loaded.file.spec())));
  CatchStopSignals();
  GM_ASSIGN_OR_RETURN(const std::unique_ptr<Writer> out, BeginOutput(arguments.out));

  v1::SubmitJobRequest request;
  *request.mutable_spec() = loaded.resolved;
  if (!std::ranges::equal(
          original.resolved.losses(), loaded.resolved.losses(),
          [](const v1::LossSpec& a, const v1::LossSpec& b) { return ToJson(a) == ToJson(b); })) {
    GM_RETURN_IF_ERROR(
        loaded.file.Locate(RebuildLosses(manifest, scratch->path(), *request.mutable_spec())));
  }
  const auto run = [&] {
    return arguments.on_cluster ? RunOnCluster(arguments, request, out.get())
                                : RunHere(arguments, request, out.get(), has_temporary_rows);
  };
  const auto is_too_large = [](const absl::Status& status) {
    return FieldOf(status) == "resources";
  };
  const v1::JobSpec& given = loaded.file.spec();
  const bool may_grow = !given.resources().has_ranks() && !given.layout().has_mesh();
  const int most_ranks = arguments.on_cluster
                             ? std::max(kMostRanksTried, manifest.job().resources().ranks())
                             : kMostRanksTried;
  const absl::Status first = run();
  absl::Status last = first;
  for (int ranks = 2; may_grow && is_too_large(last) && ranks <= most_ranks; ranks *= 2) {
    std::cerr << "the model does not fit in memory; trying again with " << ranks << " ranks\n";
    request.mutable_spec()->mutable_resources()->set_ranks(ranks);
    last = run();
  }
  return FieldOf(last).starts_with("resources") ? first : last;
}

}  // namespace

absl::Status Predict(const Arguments& arguments) { return RunInference(arguments, "predict"); }

absl::Status Evaluate(const Arguments& arguments) { return RunInference(arguments, "evaluate"); }

}  // namespace gradmesh::cli

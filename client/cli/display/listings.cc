#include "client/cli/display/listings.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/cli/display/progress.h"
#include "common/base/text.h"
#include "common/compiler/mesh/layout.h"
#include "common/job/state.h"

namespace gradmesh::cli {
namespace {

using Rows = std::vector<std::vector<std::string>>;

size_t Characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string FormatTime(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromUnixSeconds(time.seconds()),
                          absl::LocalTimeZone());
}

std::string FormatLabels(const v1::Job& job) {
  const std::map<std::string, std::string> sorted(job.labels().begin(), job.labels().end());
  return absl::StrJoin(sorted, " ", absl::PairFormatter("="));
}

// Names the way in which a variable is spread over ranks, in the words of PyTorch's users.
std::string_view StrategyName(const v1::VariablePlan& plan) {
  switch (plan.use()) {
    case v1::VariablePlan::REPLICA:
      return plan.split_slots() ? "data parallel, sharded optimizer state (ZeRO-1)"
                                : "data parallel (DDP)";
    case v1::VariablePlan::ROUTE:
      return "embedding table";
    case v1::VariablePlan::GATHER:
      return "fully sharded (FSDP)";
    case v1::VariablePlan::TENSOR_PARALLEL:
      return "tensor parallel";
    default:
      return "unknown";
  }
}

// Returns the count and its causes, such as "3 (preempted: 1, rank died: 2)".
std::string FormatRestarts(const v1::Job& job) {
  std::map<std::string, int> causes;
  for (const auto& [cause, count] : job.restarts_by_cause()) {
    causes[absl::StrReplaceAll(cause, {{"_", " "}})] = count;
  }
  return absl::StrCat(CountRestarts(job), " (",
                      absl::StrJoin(causes, ", ", absl::PairFormatter(": ")), ")");
}

std::string FormatVariables(const v1::Job& job) {
  Rows rows = {{"VARIABLE", "SHAPE", "LAYOUT", "SHARD SHAPE", "STRATEGY", "REASON"}};
  for (int v = 0; v < job.estimate().variables_size(); ++v) {
    const v1::VariablePlan& layout = job.plan().variables(v);
    const v1::Estimate::Variable& sizes = job.estimate().variables(v);
    rows.push_back({layout.name(), FormatShape(sizes.shape()), FormatLayout(layout),
                    FormatShape(sizes.shard()),
                    absl::StrCat(StrategyName(layout), sizes.trainable() ? "" : ", frozen"),
                    layout.reason()});
  }
  return FormatTable(rows);
}

// Returns the table of each rank's memory. Neighbouring ranks with the same figures share a line.
std::string FormatMemory(const v1::Estimate& estimate) {
  Rows rows = {{"RANKS", "WEIGHTS", "GRADIENTS", "OPTIMIZER STATE", "ACTIVATIONS", "PEAK MEMORY"}};
  int first = 0;
  for (int rank = 0; rank < estimate.ranks_size(); ++rank) {
    const v1::Estimate::Memory& memory = estimate.ranks(rank);
    std::vector<std::string> row = {absl::StrCat(rank)};
    for (const int64_t bytes : {memory.weights(), memory.gradients(), memory.slots(),
                                memory.activations(), memory.total()}) {
      row.push_back(FormatBytes(bytes));
    }
    if (std::equal(row.begin() + 1, row.end(), rows.back().begin() + 1)) {
      rows.back()[0] = absl::StrCat(first, "-", rank);
    } else {
      first = rank;
      rows.push_back(std::move(row));
    }
  }
  return FormatTable(rows);
}

}  // namespace

std::string FormatTable(const Rows& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], Characters(Printable(row[i])));
    }
  }
  std::string table;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Printable(row[i]);
      absl::StrAppend(&line, cell, std::string(widths[i] - Characters(cell) + 2, ' '));
    }
    absl::StrAppend(&table, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return table;
}

std::string FormatJob(const v1::Job& job) {
  Rows rows = {{"job", absl::StrCat(job.id(), job.name().empty() ? "" : " (" + job.name() + ")")},
               {"state", absl::StrCat(StateName(job.state()), ": ", FormatReason(job))},
               {"submitted", absl::StrCat(FormatTime(job.submit_time()), " by ", job.owner())}};
  if (job.priority() != 0) rows.push_back({"priority", absl::StrCat(job.priority())});
  if (!job.labels().empty()) rows.push_back({"labels", FormatLabels(job)});
  if (!job.shared_with().empty()) {
    rows.push_back({"shared with", absl::StrJoin(job.shared_with(), ", ")});
  }
  if (job.has_end_time()) rows.push_back({"ended", FormatTime(job.end_time())});
  // The coordinator leaves out the folder, and all that follows, if the job is not shared with the
  // caller.
  if (job.directory().empty()) return FormatTable(rows);

  rows.push_back({"folder", job.directory()});
  for (const std::string& warning : job.warnings()) rows.push_back({"warning", warning});
  if (job.progress().has_last_step()) rows.push_back({"progress", FormatProgress(job.progress())});
  if (!job.progress().evaluations().empty()) {
    rows.push_back({"evaluation", FormatEvaluation(*job.progress().evaluations().rbegin())});
  }
  if (!job.checkpoints().empty()) {
    rows.push_back({"checkpoint", job.checkpoints().rbegin()->directory()});
  }
  if (CountRestarts(job) > 0) rows.push_back({"restarts", FormatRestarts(job)});
  if (!job.has_plan()) return FormatTable(rows);

  rows.push_back({"mesh", FormatMesh(job.plan().mesh())});
  rows.push_back({"device", absl::AsciiStrToLower(v1::DeviceType_Name(job.plan().device()))});
  rows.push_back({"workers", absl::StrJoin(job.workers(), ", ")});
  rows.push_back(
      {"batch", absl::StrJoin(job.plan().batch_rows(), " + ") + " rows per step, by rank"});
  return absl::StrCat(FormatTable(rows), "\n", FormatVariables(job));
}

std::string FormatSummary(const v1::Job& job) {
  Rows layers = {{"LAYER", "KIND", "OUTPUT"}};
  for (const v1::LayerSummary& layer : job.layers()) {
    layers.push_back({layer.name(), layer.kind(), layer.output_shape()});
  }
  int64_t weights = 0;
  for (const v1::Estimate::Variable& variable : job.estimate().variables()) {
    weights += Product(variable.shape());
  }
  const v1::Plan& plan = job.plan();
  Rows facts = {
      {"mesh", FormatMesh(plan.mesh())},
      {"weights", FormatCount(weights)},
      {"steps", FormatCount(job.progress().total_steps())},
      {"batch", absl::StrCat("up to ", plan.batch_rows(0), " rows per rank in a step",
                             plan.micro_batch_rows() > 0
                                 ? absl::StrCat(", in micro-batches of ", plan.micro_batch_rows())
                                 : "")},
      {"communication", "each rank sends up to " +
                            FormatBytes(job.estimate().bytes_sent_per_step()) + " in a step"}};
  facts.push_back(
      {"precision", absl::StrCat(job.spec().train().precision(), ", with optimizer state in ",
                                 job.spec().optimizer().slot_type())});
  facts.push_back(
      {"activations",
       plan.recomputes()
           ? absl::StrCat("recomputed in the backward pass (activation checkpointing), in ",
                          Counted(plan.block_starts_size() + 1, "block"))
           : "kept for the backward pass"});
  facts.push_back(
      {"checkpoints",
       plan.streams_checkpoints()
           ? "training waits for them, as there is no room for a copy of the weights and optimizer "
             "state"
           : "written in the background, from a copy of the weights and optimizer state"});
  for (const std::string& warning : job.warnings()) facts.push_back({"warning", warning});
  return absl::StrJoin(
      {FormatTable(layers), FormatVariables(job), FormatMemory(job.estimate()), FormatTable(facts)},
      "\n");
}

std::string FormatJobs(const v1::ListJobsResponse& list) {
  Rows rows = {{"ID", "NAME", "OWNER", "PRIORITY", "STATE", "STEP", "SUBMITTED", "LABELS"}};
  for (const v1::Job& job : list.jobs()) {
    const v1::Progress& progress = job.progress();
    rows.push_back({absl::StrCat(job.id()), job.name().empty() ? "-" : job.name(), job.owner(),
                    absl::StrCat(job.priority()), StateName(job.state()),
                    progress.total_steps() == 0
                        ? "-"
                        : absl::StrCat(progress.last_step().step(), "/", progress.total_steps()),
                    FormatTime(job.submit_time()), FormatLabels(job)});
  }
  return FormatTable(rows);
}

std::string FormatWorkers(const v1::ListWorkersResponse& list) {
  Rows rows = {{"NAME", "HOST", "ADDRESS", "SLOTS", "FREE", "THREADS PER SLOT", "GPUS"}};
  Rows gpus = {{"WORKER", "GPU", "MODEL", "MEMORY", "USED", "BUSY"}};
  for (const v1::Worker& worker : list.workers()) {
    rows.push_back({worker.name(), worker.host(), worker.address().empty() ? "-" : worker.address(),
                    absl::StrCat(worker.slots()),
                    worker.why_unavailable().empty() ? absl::StrCat(worker.free_slots())
                                                     : "none: it " + worker.why_unavailable(),
                    absl::StrCat(worker.threads_per_slot()),
                    worker.gpus().empty()
                        ? "none: " + worker.why_no_gpus()
                        : absl::StrCat(worker.free_gpus(), " of ", worker.gpus_size(), " free")});
    for (const v1::Gpu& gpu : worker.gpus()) {
      gpus.push_back(
          {worker.name(), gpu.uuid(), gpu.model(), FormatBytes(gpu.memory_bytes()),
           gpu.has_used_memory_bytes() ? FormatBytes(gpu.used_memory_bytes()) : "-",
           gpu.has_utilization() ? absl::StrCat(std::lround(100 * gpu.utilization()), "%") : "-"});
    }
  }
  return FormatTable(rows) + (gpus.size() > 1 ? "\n" + FormatTable(gpus) : "");
}

std::string FormatAccounts(const v1::ListAccountsResponse& list) {
  Rows rows = {{"NAME", "ROLE", "SHARE", "QUOTA", "MAX PRIORITY", "TOKENS"}};
  for (const v1::Account& account : list.accounts()) {
    const auto describe = [](std::string* out, const v1::Account::Token& token) {
      absl::StrAppend(out, token.id(), " (", FormatTime(token.create_time()), ")");
    };
    rows.push_back({account.name(), account.role(), FormatNumber(account.share()),
                    account.quota() == 0 ? "-" : absl::StrCat(account.quota()),
                    account.role() == "user" ? absl::StrCat(account.max_priority()) : "-",
                    absl::StrJoin(account.tokens(), ", ", describe)});
  }
  return FormatTable(rows);
}

std::string FormatCheckpoints(const v1::CheckpointList& list, bool are_verified) {
  Rows rows = {{"STEP", "SIZE", "SCORE", "FOLDER", "STATE"}};
  for (const v1::Checkpoint& checkpoint : list.checkpoints()) {
    rows.push_back({absl::StrCat(checkpoint.step()), FormatBytes(checkpoint.bytes()),
                    checkpoint.has_score() ? absl::StrCat(checkpoint.score()) : "-",
                    checkpoint.directory(),
                    !checkpoint.damage().empty() ? "damaged: " + checkpoint.damage()
                    : are_verified               ? "verified"
                                                 : "present (only sizes checked)"});
  }
  return FormatTable(rows);
}

}  // namespace gradmesh::cli

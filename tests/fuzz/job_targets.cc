// Fuzz targets for the readers of job files and of Programs.

#include <array>

#include "absl/log/globals.h"
#include "common/compiler/frontend/apply.h"
#include "common/compiler/frontend/build.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/verify.h"
#include "common/job/job_file.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/util/message_differencer.h"
#include "tests/fuzz/checks.h"

namespace gradmesh::fuzz {
namespace {

constexpr std::array kJobs = {
    R"(data:
  train: ${DATA:-data}/rows.csv
  features: {user: {id: {}}, x: {sparse: {size: 9}}, y: number}
model:
  layers:
    - {name: table, inputs: [user], embedding: {input_dim: 1e1, output_dim: 2}}
    - {name: wide, inputs: [x], dense: {units: 2, kernel_regularizer: {l2: 0.1}}}
    - {inputs: [table, wide], add: {}}
    - batch_normalization
    - {name: out, dense: {units: 1, activation: sigmoid}}
losses: [{label: y, loss: binary_crossentropy, sample_weight: y, metrics: [accuracy]}]
optimizer: {adam: {}, convention: torch, groups: [{match: ".*", sgd: }]}
resources: {ranks: 4, min_ranks: 2}
layout: {mesh: {data: -1, model: 2}}
)",
    R"(data:
  train: &files [a.jsonl, "b c.jsonl"]
  eval: *files
  delimiter: \t
  features:
    words: {text: {end: yes}}
    before: {shifted: {of: words}}
model:
  layers:
    - {inputs: before, embedding: {input_dim: 10, output_dim: 2, mask_zero: true}}
    - {name: out, dense: {units: 10, activation: softmax}}
losses: {label: words, loss: sparse_categorical_crossentropy, metrics: perplexity}
optimizer: sgd
train: {batch_size: 1_000, early_stopping: {monitor: perplexity}}
labels: {team: text}
)"};

absl::StatusOr<JobFile> ParseJob(std::string_view text) {
  return JobFile::Parse(std::string(text), "/in/job.yaml", {{{"DATA", "/data"}, {"HERE", "."}}});
}

Verdict CheckJob(std::string_view bytes) {
  const absl::StatusOr<JobFile> file = ParseJob(bytes);
  if (!file.ok()) return Refused(file.status());
  const absl::StatusOr<v1::JobSpec> job = ResolveJob(file->spec());
  if (!job.ok()) return Refused(file->Locate(job.status()));
  GM_ASSIGN_OR_RETURN(const v1::JobSpec again, ResolveJob(*job));
  GM_PROMISE(google::protobuf::util::MessageDifferencer::Equals(*job, again));
  GM_PROMISE(job->resources().ranks() >= 1 && job->resources().ranks() <= kMostRanks);
  return true;
}

Seeds JobSeeds() {
  Seeds seeds = {kJobs[0], kJobs[1], ToJson(Job(1), /*on_one_line=*/true)};
  const auto paths = LocalFileSystem().Glob(GRADMESH_CASES "/*/job.yaml").value();
  for (const std::string& path : paths) {
    seeds.push_back(ReadFile(LocalFileSystem(), path, INT64_MAX).value());
  }
  return seeds;
}

// Programs are also fuzzed as JSON, because in binary a longer number breaks the length prefixes.
constexpr int kAsJson = 2;

absl::Status CheckAnalyses(const v1::Program& program) {
  const v1::Graph& graph = program.graph();
  GM_RETURN_IF_ERROR(VerifyProgram(program));
  GM_PROMISE(std::ssize(FindEmbeddingTables(program)) == program.variables_size());
  for (const v1::Variable& variable : program.variables()) GM_PROMISE(BytesOf(variable) > 0);
  for (const int id : FindDifferentiated(graph)) GM_PROMISE(id >= 0 && id < graph.values_size());
  for (const v1::Node* node : {FindBatchStatistics(graph), FindRowMixing(graph)}) {
    GM_PROMISE(node == nullptr || !node->results().empty());
  }
  return absl::OkStatus();
}

Verdict CheckProgram(std::string_view bytes) {
  // Protocol Buffers would log each text that is not UTF-8.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  static const std::array jobs = {Job(0), Job(1)};
  static const v1::DataSummary data = Data();
  const size_t bits = TakeByte(bytes);
  v1::JobSpec job = jobs[bits % jobs.size()];
  job.mutable_model()->clear_layers();
  job.mutable_model()->set_program("/in/program.gmp");
  v1::Prepared prepared;
  *prepared.mutable_data() = data;
  v1::Program* const program = prepared.mutable_program();
  const bool is_parsed = (bits & kAsJson) != 0
                             ? google::protobuf::json::JsonStringToMessage(bytes, program).ok()
                             : program->ParseFromString(bytes);
  if (!is_parsed) return false;
  const absl::Status verified = VerifyProgram(prepared.program());
  if (!verified.ok()) return Refused(verified);
  GM_RETURN_IF_ERROR(CheckAnalyses(prepared.program()));

  const absl::StatusOr<BuiltProgram> built = BuildProgram(job, prepared);
  GM_RETURN_IF_ERROR(built.ok() ? CheckAnalyses(built->program) : Refused(built.status()).status());
  for (const auto& [task, generates] :
       {std::pair{"predict", false}, {"predict", true}, {"evaluate", false}, {"evaluate", true}}) {
    job.mutable_apply()->set_task(task);
    job.mutable_apply()->set_generate(generates);
    const absl::StatusOr<v1::Program> applied = ProgramToApply(job, prepared.program());
    GM_RETURN_IF_ERROR(applied.ok() ? CheckAnalyses(*applied) : Refused(applied.status()).status());
    if (!applied.ok()) continue;
    for (const std::string& name : FeaturesToApply(job, applied->graph())) {
      GM_PROMISE(job.data().features().contains(name));
    }
  }
  return built.ok();
}

Seeds ProgramSeeds() {
  v1::Prepared prepared;
  *prepared.mutable_data() = Data();
  Seeds seeds;
  for (int number = 0; number < std::ssize(kJobs); ++number) {
    v1::Program program = BuildProgram(Job(number), prepared).value().program;
    // An exported Program names its sizes, and computes with them.
    for (v1::Value& value : *program.mutable_graph()->mutable_values()) {
      for (v1::Dimension& dimension : *value.mutable_shape()) {
        if (dimension.symbol().starts_with("len(")) dimension.set_symbol("T");
      }
    }
    program.mutable_graph()->add_values()->add_shape()->set_symbol("max(B*(7-2)/3, -B%4+1)");
    seeds.push_back(WithByte(number, program.SerializeAsString()));
    std::string json;
    ABSL_CHECK_OK(google::protobuf::json::MessageToJsonString(program, &json));
    seeds.push_back(WithByte(number | kAsJson, json));
  }
  return seeds;
}

}  // namespace

v1::JobSpec Job(size_t number) { return ResolveJob(ParseJob(kJobs[number])->spec()).value(); }

v1::DataSummary Data() {
  v1::DataSummary data;
  ABSL_CHECK_OK(google::protobuf::json::JsonStringToMessage(R"({"features": {
      "user": {"form": "IDS"},
      "x": {"form": "SPARSE", "shape": [9]},
      "y": {"form": "NUMBERS", "shape": [1], "offset": [0], "scale": [1]},
      "before": {"form": "IDS", "shape": [5], "lengths_key": 1},
      "words": {"form": "IDS", "shape": [5], "lengths_key": 1, "vocabulary_size": 3,
                "vocabulary_owner": "words"}}})",
                                                            &data));
  return data;
}

std::vector<Target> JobTargets() {
  return {
      {"job", CheckJob, JobSeeds},
      {"program", CheckProgram, ProgramSeeds},
  };
}

}  // namespace gradmesh::fuzz

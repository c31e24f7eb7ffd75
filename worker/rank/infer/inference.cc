#include "worker/rank/infer/inference.h"

#include <algorithm>
#include <numeric>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/frontend/logits.h"
#include "common/compiler/ir/shape.h"
#include "common/job/resolve.h"
#include "worker/rank/eval/evaluate.h"
#include "worker/rank/infer/prediction_file.h"
#include "worker/rank/infer/prediction_formatter.h"
#include "worker/rank/infer/text_generator.h"

namespace gradmesh::rank {
namespace {

// Rows are grouped by length within windows of this many rows.
constexpr int64_t kWindowRows = 8192;

// Runs one inference task: prediction or evaluation, with or without text generation.
class InferenceRunner {
 public:
  InferenceRunner(const InferenceContext& inference, const BatchReader& reader,
                  const checkpoint::Encoding& encoding)
      : inference_(inference),
        spec_(inference.task.spec()),
        graph_(inference.task.train().program().graph()),
        reader_(reader),
        encoding_(encoding),
        ragged_(reader.columns()) {
    std::erase_if(ragged_, [](const auto& entry) { return !entry.second->is_ragged(); });
  }

  absl::Status Run() {
    if (spec_.apply().generate()) {
      GM_ASSIGN_OR_RETURN(Decoder decoder, FindDecoder(spec_, graph_));
      ragged_.erase(decoder.text);
      for (const std::string& name : decoder.derived) ragged_.erase(name);
      const int64_t size = encoding_.manifest.data().features().at(decoder.text).vocabulary_size();
      generator_.emplace(inference_, reader_, std::move(decoder), size);
    }
    return spec_.apply().task() == "predict" ? Predict() : Evaluate();
  }

 private:
  // A Work function takes a micro-batch, and the row numbers of this rank's share of it.
  using Work = absl::FunctionRef<absl::Status(Batch&, std::span<const int64_t>)>;

  comm::Communicator& hosts() const { return inference_.context.host_world(); }

  void Report(int64_t rows) const {
    v1::ReadProgress progress;
    progress.set_rows(rows);
    progress.set_share(static_cast<double>(rows) / static_cast<double>(reader_.rows()));
    inference_.reporter.Report(progress);
  }

  // Runs `work` on all rows, in batches of equal lengths. No row is padded to match another, since
  // a model that does not mask padding would give another result.
  absl::Status ForEachBatch(Work work, absl::FunctionRef<absl::Status(Range)> after_window) const {
    const size_t batch_size = FindRowMixing(graph_) == nullptr ? reader_.batch_size() : 1;
    const int64_t window_rows = CeilDiv(kWindowRows, batch_size) * batch_size;
    std::vector<const data::Column*> ragged;
    ragged.reserve(ragged_.size());
    for (const auto& [name, column] : ragged_) ragged.push_back(column);
    int64_t done = 0;
    for (int64_t first = 0; first < reader_.rows(); first += window_rows) {
      const Range window = {first, std::min(first + window_rows, reader_.rows())};
      std::vector<int64_t> in_window(window.size());
      std::iota(in_window.begin(), in_window.end(), window.begin);
      for (const auto& [lengths, alike] : GroupByLengths(ragged, in_window)) {
        for (size_t start = 0; start < alike.size(); start += batch_size) {
          const auto rows =
              std::span(alike).subspan(start, std::min(batch_size, alike.size() - start));
          for (Batch& batch : reader_.Read(rows)) {
            GM_RETURN_IF_ERROR(
                Explain(rows[0], work(batch, rows.subspan(batch.share.begin, batch.share.size()))));
          }
          Report(done += std::ssize(rows));
        }
      }
      GM_RETURN_IF_ERROR(after_window(window));
    }
    return absl::OkStatus();
  }

  // Explains a failure on a row that is longer than any in training, as happens with a position
  // embedding.
  absl::Status Explain(int64_t row, const absl::Status& status) const {
    if (!absl::IsInternal(status) && !absl::IsInvalidArgument(status)) return status;
    for (const auto& [name, column] : ragged_) {
      const int64_t longest = encoding_.manifest.data().features().at(name).shape(0);
      GM_ASSIGN_OR_RETURN(const int64_t length, column->Length(row));
      if (length <= longest) continue;
      return BadInput("row ", row + 1, " has ", length, " items of ", Quoted(name),
                      ", but the training rows had at most ", longest,
                      ", and the model cannot take it: ", status.message());
    }
    return status;
  }

  std::vector<PredictionFormatter> MakeFormatters(const std::vector<std::string>& outputs) const {
    std::vector<PredictionFormatter> formatters;
    for (const std::string& output : outputs) {
      const auto loss = std::ranges::find_if(spec_.losses(), [&](const v1::LossSpec& each) {
        return each.has_loss() && OutputOf(each, graph_) == output;
      });
      v1::LossSpec resolved = loss == spec_.losses().end() ? v1::LossSpec() : *loss;
      if (!resolved.has_from_logits()) {
        resolved.set_from_logits(WasTrainedAsLogits(graph_, graph_.outputs().at(output)));
      }
      formatters.emplace_back(encoding_, resolved.has_label() ? &resolved : nullptr,
                              spec_.apply().top());
    }
    return formatters;
  }

  absl::Status Predict() const {
    const std::vector<std::string> outputs = PredictedOutputs(spec_, graph_);
    const std::vector<PredictionFormatter> formatters = MakeFormatters(outputs);
    GM_ASSIGN_OR_RETURN(PredictionFile file,
                        PredictionFile::Open(inference_.files, inference_.task, hosts()));
    const auto predict = [&](Batch& batch, std::span<const int64_t> rows) -> absl::Status {
      std::vector<std::string> lines(rows.size());
      GM_RETURN_IF_ERROR(generator_ ? AddTexts(batch, outputs[0], formatters[0], lines)
                                    : AddOutputs(batch, rows, outputs, formatters, lines));
      for (size_t i = 0; i < rows.size(); ++i) file.Add(rows[i], absl::StrCat("{", lines[i], "}"));
      return absl::OkStatus();
    };
    GM_RETURN_IF_ERROR(ForEachBatch(predict, [&](Range rows) { return file.Flush(rows); }));
    return file.Finish();
  }

  // Returns whether the row is an empty sequence. Such a row runs with one position of padding,
  // whose output is no result.
  bool HasNoPositions(const Shape& output, int64_t row) const {
    if (output.size() < 2 || !output[1].varies()) return false;
    return std::ranges::any_of(graph_.values(), [&](const v1::Value& value) {
      const auto column = ragged_.find(value.feature());
      return column != ragged_.end() && value.shape_size() > 1 && ShapeOf(value)[1] == output[1] &&
             ValueOrThrow(column->second->Length(row)) == 0;
    });
  }

  absl::Status AddOutputs(const Batch& batch, std::span<const int64_t> rows,
                          const std::vector<std::string>& outputs,
                          const std::vector<PredictionFormatter>& formatters,
                          std::vector<std::string>& lines) const {
    ShardedModel& model = inference_.model;
    GM_ASSIGN_OR_RETURN(const Tape tape, model.Evaluate(batch));
    for (int o = 0; o < std::ssize(outputs); ++o) {
      const int32_t prediction = model.graph().objectives(o).prediction();
      const at::Tensor output = tape.At(prediction);
      const Shape shape = ShapeOf(model.graph().values(prediction));
      const bool last_axis_varies = shape.size() > 1 && shape.back().varies();
      // The rows of a batch have the same lengths.
      const bool is_empty = !rows.empty() && HasNoPositions(shape, rows[0]);
      GM_ASSIGN_OR_RETURN(const at::Tensor host,
                          inference_.context.ToHost(output.to(at::kDouble).contiguous()));
      const size_t size = host.numel() / host.size(0);
      const std::string key = absl::StrCat(o > 0 ? ", " : "", JsonString(outputs[o]), ": ");
      for (size_t i = 0; i < lines.size(); ++i) {
        lines[i] += key;
        if (is_empty) {
          lines[i] += "[]";
          continue;
        }
        formatters[o].Append({DataOf<double>(host) + i * size, size}, host.sizes().slice(1),
                             last_axis_varies, lines[i]);
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddTexts(Batch& batch, const std::string& output,
                        const PredictionFormatter& formatter,
                        std::vector<std::string>& lines) const {
    GM_ASSIGN_OR_RETURN(auto texts, generator_->Generate(batch));
    for (size_t i = 0; i < lines.size(); ++i) {
      std::erase(texts[i], data::kEndId);
      formatter.AppendText(texts[i], lines[i] = JsonString(output) + ": ");
    }
    return absl::OkStatus();
  }

  absl::Status Evaluate() const {
    v1::Record record;
    GM_ASSIGN_OR_RETURN(*record.mutable_eval(),
                        EvaluateModel(inference_.model, inference_.context, reader_, 0,
                                      [&](int64_t rows) { Report(rows); }));
    if (generator_) {
      v1::EvalRecord::Entry& entry = *record.mutable_eval()->add_metrics();
      entry.set_name(MetricPrefix(spec_, spec_.losses(generator_->decoder().loss)) + "exact_match");
      GM_ASSIGN_OR_RETURN(const int64_t matches, CountMatches());
      entry.set_value(static_cast<double>(matches) / static_cast<double>(reader_.rows()));
    }
    if (inference_.context.rank() == 0) inference_.reporter.Report(record);
    return absl::OkStatus();
  }

  // Counts the generated texts that equal their labels, over all ranks. A label with an unseen word
  // never matches.
  absl::StatusOr<int64_t> CountMatches() const {
    const data::Column& labels = *reader_.columns().at(generator_->decoder().text);
    int64_t matches = 0;
    const auto compare = [&](Batch& batch, std::span<const int64_t> rows) -> absl::Status {
      GM_ASSIGN_OR_RETURN(const auto texts, generator_->Generate(batch));
      for (size_t i = 0; i < rows.size(); ++i) {
        GM_ASSIGN_OR_RETURN(const int64_t length, labels.Length(rows[i]));
        std::vector<int64_t> label(length);
        GM_RETURN_IF_ERROR(labels.ReadDense(rows.subspan(i, 1), length, label.data()));
        matches += texts[i] == label && std::ranges::count(label, data::kUnseenId) == 0 ? 1 : 0;
      }
      return absl::OkStatus();
    };
    GM_RETURN_IF_ERROR(ForEachBatch(compare, [](Range) { return absl::OkStatus(); }));
    GM_RETURN_IF_ERROR(
        hosts().AllReduce({}, &matches, 1, comm::Type::kInt64, comm::Reduction::kSum));
    return matches;
  }

  const InferenceContext& inference_;
  const v1::JobSpec& spec_;
  const v1::Graph& graph_;
  const BatchReader& reader_;
  const checkpoint::Encoding& encoding_;
  // These inputs have rows that vary in length.
  std::map<std::string, const data::Column*> ragged_;
  std::optional<TextGenerator> generator_;
};

}  // namespace

absl::Status RunInference(const InferenceContext& inference) {
  const v1::JobSpec& spec = inference.task.spec();
  std::set<std::string> labels;
  for (const v1::LossSpec& loss : spec.losses()) labels.insert(loss.label());
  GM_ASSIGN_OR_RETURN(const checkpoint::Encoding encoding,
                      checkpoint::ReadEncoding(inference.files, spec.model().weights(0), labels));
  GM_ASSIGN_OR_RETURN(const BatchReader reader, BatchReader::Open(inference.files, inference.task,
                                                                  data::kTrain, inference.context));
  inference.reporter.SetPhase(v1::RankStatus::EVALUATING, 0);
  return InferenceRunner(inference, reader, encoding).Run();
}

}  // namespace gradmesh::rank

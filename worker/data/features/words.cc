// The encoder of `category`, `label` and `text` features.

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "common/job/class_key.h"
#include "common/job/features.h"
#include "worker/data/features/extremes.h"
#include "worker/data/features/row_shapes.h"
#include "worker/data/features/tokenizer.h"
#include "worker/data/features/vocabulary.h"

namespace gradmesh::data {
namespace {

// Words are prefetched this far ahead, to hide the cache misses of a large vocabulary.
constexpr int64_t kWordsAhead = 12;
// A summary travels with every task, so it lists more classes only for the sake of their weights.
constexpr int64_t kMostClassesListed = 100'000;
// This number stands for an ignored label until all ids are known.
constexpr int64_t kIgnoredNumber = -1;

RowShapes::Rules RulesOf(const v1::Feature& feature) {
  RowShapes::Rules rules = {.mixes = !feature.has_label(), .varies = feature.has_text()};
  if (WordOptions(feature).has_length()) rules.length = WordOptions(feature).length();
  return rules;
}

class WordEncoder final : public Encoder {
 public:
  WordEncoder(FeatureSetup setup, Vocabulary& vocabulary)
      : Encoder(std::move(setup)),
        text_(setup_.feature.text()),
        is_label_(setup_.feature.has_label()),
        vocabulary_(vocabulary),
        shapes_(setup_, RulesOf(setup_.feature)),
        ids_(setup_.files, kValues) {}

  void Check(RowBlock& block, const FeatureChunk& chunk) override {
    shapes_.Check(block, chunk);
    if (!is_label_) return;
    for (int64_t row = 0; row < block.rows(); ++row) {
      for (int64_t i = chunk.ValuesOf(row).begin; i < chunk.ends[row]; ++i) {
        if (IsIgnored(chunk, i)) continue;
        const absl::Status status = chunk.words[i].empty() ? Cell().Unexpected("a label")
                                                           : vocabulary_.CheckClass(chunk.words[i]);
        if (!status.ok()) block.Reject(row, setup_.columns[0], status);
      }
    }
  }

  // The first row of each class stays in training, so that no class occurs only in evaluation.
  void KeepInTraining(const FeatureChunk& chunk, RowSplits& row_splits) const override {
    absl::flat_hash_set<std::string_view> seen;
    for (int64_t row = 0; is_label_ && row < std::ssize(row_splits); ++row) {
      for (int64_t i = chunk.ValuesOf(row).begin; row_splits[row] && i < chunk.ends[row]; ++i) {
        const std::string_view word = chunk.words[i];
        if (IsIgnored(chunk, i) || vocabulary_.IsTrained(word)) continue;
        if (seen.insert(word).second) row_splits[row] = kTrain;
      }
    }
  }

  void Append(const RowBlock& block, const FeatureChunk& chunk,
              const RowSplits& row_splits) override {
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (!row_splits[row]) continue;
      const Split split = *row_splits[row];
      Range kept = shapes_.Add(chunk, row, split);
      kept = {kept.begin + (text_.start() ? 1 : 0), kept.end - (text_.end() ? 1 : 0)};
      if (text_.start()) ids_.Append(split, kStartId);
      const auto place = [&] { return block.Place(row, setup_.columns[0]); };
      for (int64_t i = kept.begin; i < kept.end; ++i) {
        if (i + kWordsAhead < chunk.size()) vocabulary_.Prefetch(chunk.words[i + kWordsAhead]);
        const std::string_view word = chunk.words[i];
        ids_.Append(
            split, IsIgnored(chunk, i) ? kIgnoredNumber : vocabulary_.NumberOf(word, split, place));
      }
      if (text_.end()) ids_.Append(split, kEndId);
    }
  }

  absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& warnings) override {
    v1::FeatureSummary summary;
    GM_RETURN_IF_ERROR(shapes_.Finish(summary, warnings));
    const FeatureUse& use = setup_.use;
    const std::vector<int64_t>& id_of = vocabulary_.id_of_number();
    if (!id_of.empty() || use.ignored_id != kIgnoredNumber) {
      ids_.Rewrite([&](Split, int64_t, std::span<int64_t> numbers) {
        for (int64_t& number : numbers) {
          if (number == kIgnoredNumber) {
            number = use.ignored_id;
          } else if (!id_of.empty()) {
            number = id_of[number];
          }
        }
      });
    }
    GM_RETURN_IF_ERROR(ids_.Finish());
    summary.set_form(v1::FeatureSummary::IDS);
    summary.set_train_values(ids_.count(kTrain));
    summary.set_vocabulary_size(vocabulary_.size());
    summary.set_has_markers(vocabulary_.options().has_markers);
    if (!vocabulary_.words().empty()) summary.set_vocabulary_owner(vocabulary_.options().owner);
    if ((is_label_ && vocabulary_.size() <= kMostClassesListed) || use.has_class_weights) {
      summary.mutable_classes()->Assign(vocabulary_.words().begin(), vocabulary_.words().end());
    }
    if (use.pads_with_ignored_id) summary.set_pad_value(use.ignored_id);
    Extremes extremes;
    for (const int64_t id : {int64_t{0}, vocabulary_.size() - 1}) {
      extremes.AddAt(static_cast<double>(id), "the ids of " + Quoted(setup_.files.name), summary);
    }
    return summary;
  }

 private:
  absl::StatusOr<int32_t> ReadCell(const Cell& cell, RowBlock& block,
                                   FeatureChunk& chunk) const override {
    if (!setup_.feature.has_text()) return Encoder::ReadCell(cell, block, chunk);
    // The start and end tokens are empty placeholders here. Append writes their ids.
    std::vector<std::string_view>& words = chunk.words;
    const int64_t row_start = std::ssize(words);
    if (text_.start()) words.emplace_back();
    const int64_t first = std::ssize(words);
    if (!cell.is_list()) GM_RETURN_IF_ERROR(Tokenize(cell, text_, block, words));
    for (const Cell& token : cell.is_list() ? cell.items() : std::span<const Cell>()) {
      GM_RETURN_IF_ERROR(Tokenize(token, text_, block, words));
    }
    if (text_.has_length() || text_.has_max_length()) {
      const int64_t room = std::max(text_.length(), text_.max_length()) - (text_.end() ? 1 : 0);
      words.resize(std::min(std::ssize(words), row_start + room));
    }
    if (text_.reverse()) std::reverse(words.begin() + first, words.end());
    if (text_.end()) words.emplace_back();
    return RowForm::kFlatList;
  }

  absl::Status ReadValue(const Cell& cell, RowBlock& block, FeatureChunk& chunk) const override {
    GM_ASSIGN_OR_RETURN(const std::string_view word, WordOf(cell, block));
    // A label that may be masked is checked once its mask has been read.
    if (word.empty() && is_label_ && setup_.use.mask.empty()) return cell.Unexpected("a label");
    std::string_view kept = word;
    if (!setup_.data.categories_by_spelling()) {
      // A class keeps its spelling as its name. Its vocabulary matches it with other spellings.
      kept = is_label_ ? WithoutCommaZeros(word, block.file().marks) : CategoryKey(word, block);
    }
    if (kept != word && vocabulary_.options().was_hashed_by_spelling) {
      return BadInput("the model in model.weights has hashed ", Quoted(word), " apart from ",
                      Quoted(kept), "; set data.categories_by_spelling to true to keep that, or ",
                      "to false to hash both as ", Quoted(kept));
    }
    chunk.words.push_back(kept);
    return absl::OkStatus();
  }

  bool IsIgnored(const FeatureChunk& chunk, int64_t i) const {
    if (!chunk.is_masked.empty() && chunk.is_masked[i]) return true;
    const std::vector<std::string>& ignored = setup_.use.ignored_labels;
    return !ignored.empty() && std::ranges::count(ignored, ClassKey(chunk.words[i])) > 0;
  }

  const v1::Feature::Text& text_;
  const bool is_label_;
  Vocabulary& vocabulary_;
  RowShapes shapes_;
  ColumnWriter<int64_t> ids_;
};

}  // namespace

std::unique_ptr<Encoder> MakeWordEncoder(FeatureSetup setup, Vocabulary& vocabulary) {
  return std::make_unique<WordEncoder>(std::move(setup), vocabulary);
}

}  // namespace gradmesh::data

// The features `category` and `label`. Rows first get the number of their word in order of
// appearance, which is translated once all words have been counted.

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "common/base/text.h"
#include "worker/data/features/column_writer.h"
#include "worker/data/features/encoder.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kUnseenId = 1;

struct Word {
  int64_t number = 0;
  int64_t train_count = 0;
  Place first_place;
};

using Words = absl::flat_hash_map<std::string, Word>;

struct Vocabulary {
  std::vector<std::string> words;
  std::vector<int64_t> id_of_number;
};

Vocabulary ByFallingCount(const Words& words, int64_t min_count) {
  std::vector<const Words::value_type*> kept;
  for (const auto& entry : words) {
    if (entry.second.train_count >= min_count && !entry.first.empty()) kept.push_back(&entry);
  }
  std::ranges::sort(kept, [](const auto* a, const auto* b) {
    return std::tie(b->second.train_count, a->first) < std::tie(a->second.train_count, b->first);
  });
  Vocabulary vocabulary = {{"", ""}, std::vector<int64_t>(words.size(), kUnseenId)};
  for (const auto* entry : kept) {
    vocabulary.id_of_number[entry->second.number] = std::ssize(vocabulary.words);
    vocabulary.words.push_back(entry->first);
  }
  return vocabulary;
}

// Numbers are classes by their value, so "1", "+1" and "1.0" are one.
absl::StatusOr<Vocabulary> SortedClasses(const Words& words) {
  using Key = std::pair<double, std::string_view>;
  const auto value_of = [](std::string_view text) {
    double value = NAN;
    return absl::SimpleAtod(text, &value) && std::abs(value) < 0x1p53 ? value : NAN;
  };
  const bool numeric = std::ranges::none_of(words, [&](const auto& entry) {
    return entry.second.train_count > 0 && std::isnan(value_of(entry.first));
  });
  const auto key_of = [&](std::string_view text) {
    return numeric && !std::isnan(value_of(text)) ? Key(value_of(text), "") : Key(0, text);
  };

  std::vector<const Words::value_type*> in_file_order(words.size());
  for (const auto& entry : words) in_file_order[entry.second.number] = &entry;
  std::map<Key, std::pair<std::string_view, int64_t>> classes;  // To a name and an id.
  for (const auto* entry : in_file_order) {
    if (entry->second.train_count > 0) classes.try_emplace(key_of(entry->first), entry->first, 0);
  }
  Vocabulary vocabulary;
  for (auto& [key, named] : classes) {
    named.second = std::ssize(vocabulary.words);
    vocabulary.words.emplace_back(named.first);
  }
  for (const auto* entry : in_file_order) {
    const auto found = classes.find(key_of(entry->first));
    if (found == classes.end()) {
      return BadInput(entry->second.first_place.ToString(), ": the label ", Quoted(entry->first),
                      " is in no training row; ", Suggest(entry->first, vocabulary.words));
    }
    vocabulary.id_of_number.push_back(found->second.second);
  }
  return vocabulary;
}

class WordEncoder final : public Encoder {
 public:
  WordEncoder(const v1::Feature& feature, const FeatureFiles& files)
      : feature_(feature), ids_(files, kValues) {}

  absl::Status Add(const InputRow& row) override {
    const absl::Status status = AddWord(row.cells[0], row.split);
    return status.ok() ? status : Annotate(row.cells[0].place.ToString(), status);
  }

  absl::StatusOr<EncodedFeature> Finish() override {
    GM_ASSIGN_OR_RETURN(Vocabulary vocabulary,
                        feature_.has_label()
                            ? SortedClasses(words_)
                            : ByFallingCount(words_, feature_.category().min_count()));
    ids_.Translate(vocabulary.id_of_number);
    GM_RETURN_IF_ERROR(ids_.Finish());

    v1::FeatureSummary summary;
    summary.set_form(v1::FeatureSummary::IDS);
    summary.set_vocabulary_size(std::ssize(vocabulary.words));
    summary.set_train_values(ids_.count(kTrain));
    std::vector<Place> places(words_.size());
    for (const auto& [text, word] : words_) places[word.number] = word.first_place;
    Extremes extremes;
    for (size_t i = 0; i < places.size(); ++i) extremes.Add(vocabulary.id_of_number[i], places[i]);
    extremes.WriteTo(summary);
    return EncodedFeature{summary, std::move(vocabulary.words)};
  }

 private:
  absl::Status AddWord(const PlacedCell& input, Split split) {
    GM_ASSIGN_OR_RETURN(const std::string_view text, input.cell.Text(scratch_));
    auto found = words_.find(text);
    if (found == words_.end()) {
      if (!IsUtf8(text)) return input.cell.Unexpected("UTF-8 text; save the file as UTF-8");
      if (text.empty() && feature_.has_label()) return input.cell.Unexpected("a label");
      found = words_.emplace(text, Word{std::ssize(words_), 0, input.place}).first;
    }
    found->second.train_count += split == kTrain;
    ids_.Append(split, found->second.number);
    return absl::OkStatus();
  }

  const v1::Feature feature_;
  ColumnWriter<int64_t> ids_;
  Words words_;
  std::string scratch_;
};

}  // namespace

std::unique_ptr<Encoder> MakeWordEncoder(const v1::Feature& feature, const FeatureFiles& files) {
  return std::make_unique<WordEncoder>(feature, files);
}

}  // namespace gradmesh::data

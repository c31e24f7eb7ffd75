#include "worker/data/features/vocabulary.h"

#include <algorithm>
#include <map>

#include "common/base/status.h"
#include "common/job/class_key.h"
#include "worker/data/features/class_numbers.h"
#include "worker/data/features/tokenizer.h"
#include "worker/data/formats/row_source.h"
#include "worker/data/formats/text_stream.h"
#include "worker/data/hash.h"

namespace gradmesh::data {
namespace {

// With more classes than this, suggesting the nearest one for each bad row takes too long.
constexpr size_t kMostSuggested = 1000;

std::string Choices(std::string_view word, const std::vector<std::string>& classes) {
  return classes.size() > kMostSuggested ? "" : "; " + Suggest(word, classes);
}

}  // namespace

absl::Status Vocabulary::ReadFile(FileSystem& files, const std::string& path,
                                  const std::string& encoding) {
  GM_ASSIGN_OR_RETURN(auto file, AsBadInput(files.Open(path)));
  GM_ASSIGN_OR_RETURN(TextStream text,
                      TextStream::Open(std::move(file), path, encoding, /*prefers_utf8=*/true));
  const FileFacts facts = {path};
  std::vector<std::string> words = ReservedWords();
  absl::flat_hash_map<std::string, int64_t> line_of;
  while (true) {
    GM_ASSIGN_OR_RETURN(const std::string_view lines, text.Peek(RowSource::kBlockBytes));
    if (lines.empty()) break;
    RowBlock block(facts);
    absl::Status status;
    ForEachLine(lines, text.line(), [&](std::string_view line, int64_t number) {
      const absl::StatusOr<std::string_view> word = WordOf(Cell::Text(line), block);
      if (!word.ok()) return status.Update(Annotate(facts.Place(number), word.status()));
      if (const auto [first, is_new] = line_of.try_emplace(*word, number); !is_new) {
        status.Update(BadInput(facts.Place(number), ": ", Quoted(*word), " is already on line ",
                               first->second));
      }
      words.emplace_back(*word);
    });
    GM_RETURN_IF_ERROR(status);
    text.Take(lines.size());
  }
  if (line_of.empty()) return BadInput(path, " is empty, but should have a word on each line");
  Fix(std::move(words));
  return absl::OkStatus();
}

void Vocabulary::Fix(std::vector<std::string> words) {
  is_fixed_ = true;
  words_ = std::move(words);
  for (int64_t id = reserved(); id < std::ssize(words_); ++id) entries_.try_emplace(words_[id], id);
  const auto is_number = [](const std::string& word) { return ClassValue(word).has_value(); };
  finds_by_key_ = options_.merges_spellings ||
                  (options_.is_of_classes && std::ranges::all_of(words_, is_number));
  for (int64_t id = reserved(); finds_by_key_ && id < std::ssize(words_); ++id) {
    entries_.try_emplace(ClassKey(words_[id]), id);
  }
}

const Vocabulary::Entry* Vocabulary::FindFixed(std::string_view word) const {
  auto found = entries_.find(word);
  if (found == entries_.end() && finds_by_key_) found = entries_.find(ClassKey(word));
  return found == entries_.end() ? nullptr : &found->second;
}

int64_t Vocabulary::NumberOf(std::string_view word, Split split,
                             absl::FunctionRef<std::string()> place) {
  if (word.empty()) return kUnseenId;
  if (options_.limits.has_buckets()) {
    return reserved() + static_cast<int64_t>(StableHash(word) % options_.limits.buckets());
  }
  if (is_fixed_) {
    ++looked_up_;
    if (const Entry* entry = FindFixed(word)) return entry->number;
    NoteUnseen(word, 1);
    return kUnseenId;
  }
  const auto [found, is_new] = entries_.try_emplace(word, reserved() + std::ssize(entries_));
  if (is_new && options_.is_of_classes) first_places_.push_back(split == kEval ? place() : "");
  ++(split == kTrain ? found->second.train_count : found->second.eval_count);
  return found->second.number;
}

absl::Status Vocabulary::CheckClass(std::string_view word) const {
  if (!is_fixed_ || FindFixed(word) != nullptr) return absl::OkStatus();
  return BadInput("the label ", Quoted(word), " is not among the classes",
                  options_.limits.has_vocabulary() ? "" : " of the model", Choices(word, words_));
}

bool Vocabulary::IsTrained(std::string_view word) const {
  const auto found = entries_.find(word);
  return is_fixed_ || (found != entries_.end() && found->second.train_count > 0);
}

absl::Status Vocabulary::Finish(std::vector<std::string>& warnings) {
  if (options_.limits.has_buckets()) return absl::OkStatus();
  if (!is_fixed_ && options_.is_of_classes) GM_RETURN_IF_ERROR(OrderClasses());
  if (!is_fixed_ && !options_.is_of_classes) OrderByCount();
  entries_ = {};
  if (2 * unseen_ > looked_up_) {
    warnings.push_back(absl::StrCat(FormatCount(unseen_), " of ", Counted(looked_up_, "value"),
                                    is_fixed_ ? "" : " for evaluation", ", such as ",
                                    Quoted(unseen_example_), ", are not in the vocabulary of ",
                                    Quoted(options_.owner)));
  }
  return absl::OkStatus();
}

int64_t Vocabulary::size() const {
  return options_.limits.has_buckets() ? reserved() + options_.limits.buckets()
                                       : std::ssize(words_);
}

int64_t Vocabulary::reserved() const {
  if (options_.is_of_classes) return 0;
  return 1 + (options_.has_markers ? kEndId : kUnseenId);
}

std::vector<std::string> Vocabulary::ReservedWords() const {
  std::vector<std::string> words = {"", "", "<start>", "<end>"};
  words.resize(reserved());
  return words;
}

void Vocabulary::NoteUnseen(std::string_view word, int64_t count) {
  if (unseen_ == 0 || word < unseen_example_) unseen_example_ = word;
  unseen_ += count;
}

void Vocabulary::OrderByCount() {
  std::vector<std::pair<int64_t, const Entries::value_type*>> kept;
  for (const auto& each : entries_) {
    const auto& [word, entry] = each;
    looked_up_ += entry.eval_count;
    if (entry.train_count == 0) NoteUnseen(word, entry.eval_count);
    if (entry.train_count >= options_.limits.min_count()) {
      kept.emplace_back(entry.train_count, &each);
    }
  }
  std::ranges::sort(kept, [](const auto& a, const auto& b) {
    return a.first != b.first ? a.first > b.first : a.second->first < b.second->first;
  });
  if (options_.limits.has_max_size() && std::ssize(kept) > options_.limits.max_size()) {
    kept.resize(options_.limits.max_size());
  }
  words_ = ReservedWords();
  id_of_number_.assign(reserved() + entries_.size(), kUnseenId);
  for (int64_t id = 0; id < reserved(); ++id) id_of_number_[id] = id;
  for (const auto& [count, each] : kept) {
    id_of_number_[each->second.number] = std::ssize(words_);
    words_.push_back(each->first);
  }
}

absl::Status Vocabulary::OrderClasses() {
  using Key = std::pair<double, std::string>;
  const bool is_numeric = std::ranges::all_of(entries_, [](const auto& each) {
    return each.second.train_count == 0 || ClassValue(each.first);
  });
  const auto key_of = [&](std::string_view word) {
    const std::string key = ClassKey(word);
    const std::optional<double> value = is_numeric ? ClassValue(key) : std::nullopt;
    return Key(value.value_or(0), value || options_.merges_spellings ? key : word);
  };
  std::vector<const Entries::value_type*> in_file_order(entries_.size());
  for (const auto& each : entries_) in_file_order[each.second.number] = &each;
  std::map<Key, std::string_view> first_spellings;
  for (const auto* each : in_file_order) {
    if (each->second.train_count > 0) first_spellings.try_emplace(key_of(each->first), each->first);
  }
  for (const auto& [key, name] : first_spellings) words_.emplace_back(name);
  words_ = NumberClasses(std::move(words_), options_.use);
  std::map<Key, int64_t> ids;
  for (int64_t id = 0; id < std::ssize(words_); ++id) ids.try_emplace(key_of(words_[id]), id);
  for (const auto* each : in_file_order) {
    const auto found = ids.find(key_of(each->first));
    if (found == ids.end()) {
      return BadInput(first_places_[each->second.number], ": the label ", Quoted(each->first),
                      " is in no training row, and the feature has no vocabulary that lists it",
                      Choices(each->first, words_));
    }
    id_of_number_.push_back(found->second);
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::data

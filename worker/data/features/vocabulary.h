// Builds the vocabularies that map words and classes to ids.

#ifndef GRADMESH_WORKER_DATA_FEATURES_VOCABULARY_H_
#define GRADMESH_WORKER_DATA_FEATURES_VOCABULARY_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/data/feature_uses.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {

// The words of one or more features, or the classes of a label. A vocabulary is fixed (given in
// advance), hashed, or learnt. A learnt one works in two passes: NumberOf gives each word a
// provisional number in order of appearance, and after Finish, id_of_number maps those numbers to
// the final ids. The class is not thread-safe.
class Vocabulary {
 public:
  struct Options {
    std::string owner;
    v1::Feature::Text limits;
    bool is_of_classes = false;
    // If true, ids are reserved for a start and an end token.
    bool has_markers = false;
    // If true, words with the same ClassKey are one word. That always holds for classes that are
    // all numbers.
    bool merges_spellings = false;
    // If true, an earlier model hashed each spelling separately, so merging two spellings would
    // move a word to another row of its embedding table.
    bool was_hashed_by_spelling = false;
    // This says how the model numbers its classes.
    FeatureUse use;
  };

  explicit Vocabulary(Options options) : options_(std::move(options)) {}

  // ReadFile fixes the vocabulary to a file's words, which follow the reserved ids. Fix takes the
  // words as a model stores them, with the reserved ids included.
  absl::Status ReadFile(FileSystem& files, const std::string& path, const std::string& encoding);
  void Fix(std::vector<std::string> words);

  void Prefetch(std::string_view word) const { entries_.prefetch(word); }
  // Counts a word and returns its number, which is already its id in a fixed or hashed vocabulary.
  // Reserved ids are their own numbers. `place` is called only for a new class, for a later error
  // message.
  int64_t NumberOf(std::string_view word, Split split, absl::FunctionRef<std::string()> place);
  // Returns INVALID_ARGUMENT if the vocabulary is fixed and lacks this class.
  absl::Status CheckClass(std::string_view word) const;
  // Returns whether the word has occurred in a training row, or the vocabulary is fixed.
  bool IsTrained(std::string_view word) const;

  absl::Status Finish(std::vector<std::string>& warnings);

  // These are valid after Finish. id_of_number is empty if numbers are already ids, and words is
  // empty if words are hashed.
  const std::vector<int64_t>& id_of_number() const { return id_of_number_; }
  const std::vector<std::string>& words() const { return words_; }
  int64_t size() const;

  const Options& options() const { return options_; }
  bool is_fixed() const { return is_fixed_; }

 private:
  struct Entry {
    int64_t number = 0;
    int64_t train_count = 0;
    int64_t eval_count = 0;
  };
  using Entries = absl::flat_hash_map<std::string, Entry>;

  int64_t reserved() const;
  std::vector<std::string> ReservedWords() const;
  const Entry* FindFixed(std::string_view word) const;
  void NoteUnseen(std::string_view word, int64_t count);
  void OrderByCount();
  absl::Status OrderClasses();

  const Options options_;
  bool is_fixed_ = false;
  Entries entries_;
  // If true, a fixed vocabulary also finds a word in another spelling.
  bool finds_by_key_ = false;
  // For each class that first occurs in an evaluation row, this has the place of that row.
  std::vector<std::string> first_places_;
  std::vector<int64_t> id_of_number_;
  std::vector<std::string> words_;

  // These count the words that the vocabulary does not learn from, to warn if most are unknown.
  int64_t looked_up_ = 0;
  int64_t unseen_ = 0;
  std::string unseen_example_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_VOCABULARY_H_

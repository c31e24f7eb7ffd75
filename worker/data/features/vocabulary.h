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

// The words of one or more features, or the classes of a label. Unless it is fixed or hashed, words
// first get a number in order of appearance, and their ids once all have been counted.
class Vocabulary {
 public:
  struct Options {
    std::string owner;
    v1::Feature::Text limits;
    bool is_of_classes = false;
    bool has_markers = false;
    // Words with one ClassKey are the same. Among classes that are all numbers, they always are.
    bool merges_spellings = false;
    // An earlier model's rows are those of other buckets wherever two spellings are merged.
    bool was_hashed_by_spelling = false;
    // How the model numbers classes.
    FeatureUse use;
  };

  explicit Vocabulary(Options options) : options_(std::move(options)) {}

  // These two fix it: by words that follow the reserved ids, and as a model has it.
  absl::Status ReadFile(FileSystem& files, const std::string& path, const std::string& encoding);
  void Fix(std::vector<std::string> words);

  void Prefetch(std::string_view word) const { entries_.prefetch(word); }
  // The numbers of reserved ids are those ids. `place` is asked only of a new class.
  int64_t NumberOf(std::string_view word, Split split, absl::FunctionRef<std::string()> place);
  // An error if it is fixed, and lacks this class.
  absl::Status CheckClass(std::string_view word) const;
  bool IsTrained(std::string_view word) const;

  absl::Status Finish(std::vector<std::string>& warnings);

  // After Finish. The first is empty if numbers are ids, and the second if words are hashed.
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
  // A fixed vocabulary also finds a word in another spelling.
  bool finds_by_key_ = false;
  std::vector<std::string> first_places_;  // Of classes that start in a row for evaluation.
  std::vector<int64_t> id_of_number_;
  std::vector<std::string> words_;

  // Of the words that it does not learn from.
  int64_t looked_up_ = 0;
  int64_t unseen_ = 0;
  std::string unseen_example_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_VOCABULARY_H_

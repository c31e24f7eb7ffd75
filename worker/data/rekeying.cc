#include "worker/data/rekeying.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/trained_model.h"
#include "common/compiler/frontend/keyed_axes.h"
#include "common/compiler/ir/variable_names.h"
#include "common/job/class_key.h"
#include "common/job/features.h"
#include "common/storage/job_files.h"
#include "worker/data/hash.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {
namespace {

using FormerIds = std::optional<std::vector<int64_t>>;

// What the ids of a feature stand for. With neither words nor buckets, each stands for itself.
struct Keys {
  bool are_plain() const { return words == nullptr && buckets == 0; }
  int64_t size() const { return words != nullptr ? std::ssize(*words) : reserved + buckets; }
  int64_t BucketOf(std::string_view word) const {
    return reserved + static_cast<int64_t>(StableHash(word) % buckets);
  }

  const std::vector<std::string>* words = nullptr;
  int64_t buckets = 0;
  int64_t reserved = 0;
  // If true, a vocabulary file has ordered the words, perhaps to suit a table of plain ids.
  bool are_listed = false;
};

Keys KeysOf(const std::string& name, const v1::DataSpec& spec, const v1::DataSummary& data,
            const checkpoint::Vocabularies& vocabularies) {
  const auto feature = spec.features().find(name);
  const auto summary = data.features().find(name);
  if (feature == spec.features().end() || summary == data.features().end() ||
      summary->second.vocabulary_size() <= 0) {
    return {};
  }
  Keys keys;
  if (!feature->second.has_label()) {
    keys.reserved = 1 + (summary->second.has_markers() ? kEndId : kUnseenId);
    const auto owner = spec.features().find(VocabularyOwner(spec, name));
    keys.are_listed = owner != spec.features().end() && WordOptions(owner->second).has_vocabulary();
  }
  const auto words = vocabularies.find(summary->second.vocabulary_owner());
  if (words != vocabularies.end()) {
    keys.words = &words->second;
  } else {
    keys.buckets = std::max<int64_t>(0, summary->second.vocabulary_size() - keys.reserved);
  }
  return keys;
}

// Words can be found in an embedding table of plain ids only if they spell such ids.
FormerIds AmongPlainIds(const Keys& now) {
  if (now.words == nullptr || now.are_listed) return std::nullopt;
  std::vector<int64_t> ids(now.size(), AxisSource::kNew);
  for (int64_t id = now.reserved; id < now.size(); ++id) {
    if (!absl::SimpleAtoi(ClassKey((*now.words)[id]), &ids[id]) || ids[id] < 0) return std::nullopt;
  }
  return ids;
}

// Returns the former id of each of `count` plain ids, which stand for the words that spell them.
absl::StatusOr<FormerIds> AmongFormerWords(const Keys& former, int64_t count) {
  std::vector<int64_t> ids(count, AxisSource::kNew);
  if (former.buckets > 0) {
    for (int64_t id = 0; id < count; ++id) ids[id] = former.BucketOf(absl::StrCat(id));
    return ids;
  }
  const bool are_classes = former.reserved == 0;
  // A number with two spellings gets the row of the commoner one, which comes first.
  for (int64_t id = former.size() - 1; id >= former.reserved; --id) {
    const std::string& word = (*former.words)[id];
    int64_t number = 0;
    const bool is_integer = absl::SimpleAtoi(ClassKey(word), &number);
    if (is_integer && number >= 0 && number < count) {
      ids[number] = id;
    } else if (are_classes || (former.are_listed && !is_integer)) {
      // Users know the numbers of classes and of listed words, so the ids are those numbers.
      return std::nullopt;
    } else if (!is_integer) {
      return BadInput("it holds plain ids, but the saved rows are those of words such as ",
                      Quoted(word), ", so none can be matched; keep the kind of the feature, ",
                      "or give the variable a new name and set model.strict to false");
    }
  }
  return ids;
}

void MatchWords(const Keys& former, const Keys& now, std::vector<int64_t>& ids) {
  absl::flat_hash_map<std::string, int64_t> id_of;
  for (const bool as_written : {true, false}) {
    for (int64_t id = former.reserved; id < former.size(); ++id) {
      id_of.try_emplace(as_written ? (*former.words)[id] : ClassKey((*former.words)[id]), id);
    }
  }
  for (int64_t id = now.reserved; id < now.size(); ++id) {
    auto found = id_of.find((*now.words)[id]);
    if (found == id_of.end()) found = id_of.find(ClassKey((*now.words)[id]));
    if (found != id_of.end()) ids[id] = found->second;
  }
}

// Returns the former id of each id, or nothing if ids keep their positions. The variable has room
// for `count` ids.
absl::StatusOr<FormerIds> FormerIdsOf(const Keys& former, const Keys& now, int64_t count) {
  if (former.are_plain()) return AmongPlainIds(now);
  if (now.are_plain()) return AmongFormerWords(former, count);
  if (now.buckets > 0 && former.buckets > 0 && now.buckets != former.buckets) {
    return BadInput("its words are hashed into ", Counted(now.buckets, "bucket"),
                    ", but were into ", former.buckets,
                    ", so no row can be matched with its words; keep that number, ",
                    "or give the variable a new name and set model.strict to false");
  }
  const bool has_same_words = now.words != nullptr && former.words != nullptr
                                  ? *now.words == *former.words
                                  : now.buckets == former.buckets;
  if (has_same_words && now.reserved == former.reserved) return std::nullopt;

  std::vector<int64_t> ids(now.size(), AxisSource::kNew);
  std::iota(ids.begin(), ids.begin() + std::min({now.reserved, former.reserved, now.size()}), 0);
  if (former.buckets > 0) {
    for (int64_t id = now.reserved; id < now.size(); ++id) {
      ids[id] =
          now.buckets > 0 ? id - now.reserved + former.reserved : former.BucketOf((*now.words)[id]);
    }
  } else if (now.buckets > 0) {
    // A bucket starts from the commonest of its words, which is the first.
    for (int64_t id = former.size() - 1; id >= former.reserved; --id) {
      ids[now.BucketOf(ClassKey((*former.words)[id]))] = id;
    }
  } else {
    MatchWords(former, now, ids);
  }
  return ids;
}

// A trained model among the weights.
struct FormerModel {
  checkpoint::Encoding encoding;
  // The axes are keyed by the names of the model's saved tensors.
  KeyedAxes axes;
};

absl::StatusOr<FormerModel> ReadFormerModel(FileSystem& files, const std::string& folder) {
  FormerModel model;
  GM_ASSIGN_OR_RETURN(model.encoding, checkpoint::ReadEncoding(files, folder));
  GM_ASSIGN_OR_RETURN(const v1::Program program,
                      checkpoint::ReadProgramFile(files, JoinPath(folder, job_files::kProgram)));
  model.axes = FindKeyedAxes(model.encoding.manifest.job(), program.graph());
  for (const v1::Variable& variable : program.variables()) {
    for (const std::string& alias : variable.aliases()) {
      model.axes[alias] = model.axes[variable.name()];
    }
  }
  return model;
}

class Rekeyer {
 public:
  Rekeyer(FileSystem& files, const v1::JobSpec& spec, const v1::DataSummary& data)
      : files_(files), spec_(spec), data_(data) {}

  absl::Status AddAxis(const v1::Variable& variable, int axis, const KeyedAxis& key,
                       const SavedTensor& saved, Rekeying& rekeying) {
    if (!trained_folders_.contains(saved.path)) {
      GM_ASSIGN_OR_RETURN(trained_folders_[saved.path], TrainedFolderOf(files_, saved.path));
    }
    const std::string& folder = trained_folders_.at(saved.path);
    if (folder.empty()) return CheckNeedsNoWords(variable, key, saved);
    GM_RETURN_IF_ERROR(Read(folder));
    FormerModel& model = models_.at(folder);
    const std::map<int, KeyedAxis>& former_axes = model.axes[rekeying.tensor];
    if (!former_axes.contains(axis)) return absl::OkStatus();
    const KeyedAxis& former = former_axes.at(axis);
    const v1::ModelManifest& manifest = model.encoding.manifest;
    absl::StatusOr<FormerIds> ids = FormerIdsOf(
        KeysOf(former.feature, manifest.job().data(), manifest.data(), model.encoding.vocabularies),
        KeysOf(key.feature, spec_.data(), data_, *vocabularies_),
        key.role == KeyedAxis::kBinaryHead ? 2 : variable.shape(axis));
    GM_RETURN_IF_ERROR(Annotate(
        absl::StrCat(Quoted(variable.name()), " is indexed by the feature ", Quoted(key.feature)),
        ids.status()));

    const int64_t saved_size = saved.entry.shape[axis];
    if (key.role == KeyedAxis::kBinaryHead || former.role == KeyedAxis::kBinaryHead) {
      rekeying.negates = key.role == former.role && *ids && (*ids)->size() == 2 &&
                         ((**ids)[0] == 1 || (**ids)[1] == 0);
      if (rekeying.negates) rekeying.axes[axis] = {.feature = key.feature, .unmoved = saved_size};
    } else if (*ids) {
      std::ranges::replace_if(
          **ids, [&](int64_t id) { return id >= saved_size; }, AxisSource::kNew);
      rekeying.axes[axis] = {key.feature, std::move(**ids)};
    } else if (key.role == KeyedAxis::kTable && variable.shape(axis) > saved_size) {
      rekeying.axes[axis] = {.feature = key.feature, .unmoved = saved_size};
    }
    return absl::OkStatus();
  }

 private:
  // Weights that were moved out of their model's folder have no vocabularies, and can only be
  // loaded by position. That is right if the job has the same vocabularies, or takes their order
  // from a file or from its Program's classes.
  absl::Status CheckNeedsNoWords(const v1::Variable& variable, const KeyedAxis& key,
                                 const SavedTensor& saved) const {
    const auto summary = data_.features().find(key.feature);
    if (saved.encoding_digest.empty() || saved.encoding_digest == data_.encoding_digest() ||
        summary == data_.features().end() || summary->second.vocabulary_owner().empty() ||
        WordOptions(spec_.data().features().at(summary->second.vocabulary_owner()))
            .has_vocabulary() ||
        (key.role != KeyedAxis::kTable && spec_.model().has_program())) {
      return absl::OkStatus();
    }
    return BadInput(saved.path, " was trained with other vocabularies or statistics than this job ",
                    "has, so ", Quoted(variable.name()), " cannot be matched with the words of ",
                    Quoted(key.feature), "; name the model's folder, which has its vocabularies");
  }

  absl::Status Read(const std::string& folder) {
    if (!vocabularies_) {
      GM_ASSIGN_OR_RETURN(vocabularies_, checkpoint::ReadVocabularies(files_, data_));
    }
    if (!models_.contains(folder)) {
      GM_ASSIGN_OR_RETURN(FormerModel model, ReadFormerModel(files_, folder));
      models_.emplace(folder, std::move(model));
    }
    return absl::OkStatus();
  }

  FileSystem& files_;
  const v1::JobSpec& spec_;
  const v1::DataSummary& data_;
  // The vocabularies and the models are read when a variable first needs them.
  std::optional<checkpoint::Vocabularies> vocabularies_;
  std::map<std::string, FormerModel> models_;           // The key is the folder.
  std::map<std::string, std::string> trained_folders_;  // The key is a file of weights.
};

}  // namespace

absl::StatusOr<std::map<std::string, Rekeying>> FindRekeyings(
    FileSystem& files, const v1::JobSpec& spec, const v1::DataSummary& data,
    const v1::Program& program, const std::map<std::string, SavedTensor>& saved) {
  Rekeyer rekeyer(files, spec, data);
  KeyedAxes keyed = FindKeyedAxes(spec, program.graph());
  std::map<std::string, Rekeying> rekeyings;
  for (const v1::Variable& variable : program.variables()) {
    const std::vector<std::string> names = StoredNamesOf(variable);
    const auto name =
        std::ranges::find_if(names, [&](const std::string& each) { return saved.contains(each); });
    if (name == names.end() || variable.type() != v1::FLOAT32 ||
        std::ssize(saved.at(*name).entry.shape) != variable.shape_size()) {
      continue;
    }
    Rekeying rekeying = {*name};
    for (const auto& [axis, key] : keyed[variable.name()]) {
      GM_RETURN_IF_ERROR(rekeyer.AddAxis(variable, axis, key, saved.at(*name), rekeying));
    }
    if (!rekeying.axes.empty()) rekeyings[variable.name()] = std::move(rekeying);
  }
  return rekeyings;
}

}  // namespace gradmesh::data

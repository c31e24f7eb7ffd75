#include "common/checkpoint/trained_model.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/compiler/ir/verify.h"
#include "common/job/features.h"
#include "common/job/former_defaults.h"
#include "common/job/media.h"
#include "common/job/prepared_manifest.h"
#include "common/storage/job_files.h"
#include "common/system/security/digest.h"
#include "google/protobuf/json/json.h"
#include "nlohmann/json.hpp"

namespace gradmesh::checkpoint {
namespace {

using nlohmann::json;

constexpr int64_t kLargestModelManifest = 64'000'000;
// Objects are limited because two bytes of JSON can take hundreds of bytes once parsed.
constexpr int64_t kMostObjects = 500'000;

absl::StatusOr<std::string> ReadManifestText(FileSystem& files, const std::string& folder) {
  const std::string path = JoinPath(folder, job_files::kModelManifest);
  GM_ASSIGN_OR_RETURN(const bool exists, AsBadInput(files.Exists(path)));
  if (exists) return AsBadInput(ReadFile(files, path, kLargestModelManifest));
  return BadInput(folder, " holds no trained model: it has no ", job_files::kModelManifest,
                  "; gradmesh export makes one from a checkpoint");
}

absl::Status CheckSummary(const v1::FeatureSummary& summary) {
  int64_t elements = 1;
  const bool has_sizes = std::ranges::all_of(summary.shape(), [&](int64_t size) {
    return size > 0 && !__builtin_mul_overflow(elements, size, &elements);
  });
  if (has_sizes && summary.offset_size() == summary.scale_size()) return absl::OkStatus();
  return BadInput("the description of a feature is damaged");
}

absl::StatusOr<v1::ModelManifest> ParseManifest(const std::string& text) {
  if (const int64_t objects = std::ranges::count(text, '{'); objects > kMostObjects) {
    return BadInput("it has ", Counted(objects, "object"), ", and the limit is ",
                    FormatCount(kMostObjects));
  }
  // The version is checked first, since a later one may have fields that are unknown here.
  google::protobuf::json::ParseOptions lenient;
  lenient.ignore_unknown_fields = true;
  v1::ModelManifest manifest;
  google::protobuf::json::JsonStringToMessage(text, &manifest, lenient).IgnoreError();
  GM_RETURN_IF_ERROR(CheckFormatVersion("model", manifest.version(), kModelVersion));
  const absl::Status parsed = google::protobuf::json::JsonStringToMessage(text, &manifest);
  if (!parsed.ok() || manifest.version() < 1) {
    return BadInput("this is damaged, or from a newer gradmesh: ",
                    parsed.ok() ? "it has no version" : Printable(parsed.message()));
  }
  for (const auto& [name, summary] : manifest.data().features()) {
    GM_RETURN_IF_ERROR(CheckSummary(summary));
  }
  UpgradeStoredJob(manifest.version(), *manifest.mutable_job());
  return manifest;
}

// Parses vocabularies.json, and keeps the vocabularies that `sizes` lists. It stops at anything
// unexpected, so that a damaged file takes no more memory than a sound one.
class VocabularyReader final : public json::json_sax_t {
 public:
  VocabularyReader(const std::map<std::string, int64_t>& sizes, Vocabularies& vocabularies)
      : sizes_(sizes), vocabularies_(vocabularies) {}

  bool start_object(size_t) override { return ++depth_ == 1; }
  bool end_object() override { return true; }
  bool key(std::string& owner) override {
    owner_ = sizes_.find(owner);
    return true;
  }
  bool start_array(size_t) override {
    words_ = owner_ == sizes_.end() ? nullptr : &vocabularies_[owner_->first];
    return ++depth_ == 2;
  }
  bool end_array() override { return --depth_ == 1; }
  bool string(std::string& word) override {
    if (depth_ != 2 || words_ == nullptr) return depth_ == 2;
    words_->push_back(word);
    return std::ssize(*words_) <= owner_->second;
  }

  bool null() override { return false; }
  bool boolean(bool) override { return false; }
  bool number_integer(int64_t) override { return false; }
  bool number_unsigned(uint64_t) override { return false; }
  bool number_float(double, const std::string&) override { return false; }
  bool binary(json::binary_t&) override { return false; }
  bool parse_error(size_t, const std::string&, const json::exception&) override { return false; }

 private:
  const std::map<std::string, int64_t>& sizes_;
  Vocabularies& vocabularies_;
  std::map<std::string, int64_t>::const_iterator owner_ = sizes_.end();
  std::vector<std::string>* words_ = nullptr;
  int depth_ = 0;
};

// `text` is the contents of the folder's vocabularies.json.
absl::StatusOr<Vocabularies> ParseVocabularies(const std::string& folder, const std::string& text,
                                               const v1::DataSummary& data,
                                               const std::optional<std::set<std::string>>& only) {
  std::map<std::string, int64_t> sizes;
  for (const auto& [name, summary] : data.features()) {
    if (summary.vocabulary_owner().empty() || (only && !only->contains(name))) continue;
    const auto known = sizes.emplace(summary.vocabulary_owner(), summary.vocabulary_size()).first;
    if (known->second == summary.vocabulary_size()) continue;
    return BadInput(JoinPath(folder, job_files::kModelManifest), ": the vocabulary of ",
                    Quoted(known->first), " has two sizes");
  }
  const std::string path = JoinPath(folder, job_files::kVocabularies);
  Vocabularies vocabularies;
  VocabularyReader reader(sizes, vocabularies);
  const bool is_sound = json::sax_parse(text, &reader);
  for (const auto& [owner, size] : sizes) {
    const auto words = vocabularies.find(owner);
    if (words == vocabularies.end() || std::ssize(words->second) != size) {
      return BadInput(path, " does not have the ", Counted(size, "word"), " of ", Quoted(owner));
    }
  }
  if (!is_sound && !sizes.empty()) return BadInput(path, " is damaged");
  return vocabularies;
}

}  // namespace

absl::StatusOr<v1::ModelManifest> ReadModelManifest(FileSystem& files, const std::string& folder) {
  GM_ASSIGN_OR_RETURN(const std::string text, ReadManifestText(files, folder));
  absl::StatusOr<v1::ModelManifest> manifest = ParseManifest(text);
  GM_RETURN_IF_ERROR(Annotate(JoinPath(folder, job_files::kModelManifest), manifest.status()));
  return manifest;
}

absl::StatusOr<v1::Program> ReadProgramFile(FileSystem& files, const std::string& path,
                                            int64_t limit, std::string* bytes) {
  GM_ASSIGN_OR_RETURN(std::string contents, AsBadInput(ReadFile(files, path, limit)));
  v1::Program program;
  if (!program.ParseFromString(contents)) {
    return BadInput(path, " is damaged, or is not a Program; gradmesh.export_torch writes one");
  }
  GM_RETURN_IF_ERROR(Annotate(path, VerifyProgram(program)));
  if (bytes != nullptr) *bytes = std::move(contents);
  return program;
}

absl::StatusOr<Vocabularies> ReadVocabularies(FileSystem& files, const v1::DataSummary& data) {
  GM_ASSIGN_OR_RETURN(const std::string text,
                      ReadPreparedFile(files, data.directory(), job_files::kVocabularies));
  return ParseVocabularies(data.directory(), text, data, std::nullopt);
}

absl::StatusOr<Encoding> ReadEncoding(FileSystem& files, const std::string& folder,
                                      const std::optional<std::set<std::string>>& only) {
  Encoding encoding;
  GM_ASSIGN_OR_RETURN(encoding.manifest, ReadModelManifest(files, folder));
  const std::string path = JoinPath(folder, job_files::kVocabularies);
  GM_ASSIGN_OR_RETURN(const std::string text, AsBadInput(ReadFile(files, path, INT64_MAX)));
  GM_ASSIGN_OR_RETURN(const std::string manifest, ReadManifestText(files, folder));
  encoding.digest = Digest().Add(manifest).Add(text).Finish();
  GM_ASSIGN_OR_RETURN(encoding.vocabularies,
                      ParseVocabularies(folder, text, encoding.manifest.data(), only));
  return encoding;
}

v1::JobSpec JobToApply(const v1::ModelManifest& manifest, const std::string& folder) {
  const v1::JobSpec& trained = manifest.job();
  v1::JobSpec job;
  job.set_name(trained.name());
  // The format of the files is not copied. Readers take it from the model, and only as a first
  // guess.
  v1::DataSpec& data = *job.mutable_data();
  *data.mutable_features() = trained.data().features();
  *data.mutable_missing_values() = trained.data().missing_values();
  if (trained.data().categories_by_spelling()) data.set_categories_by_spelling(true);
  if (trained.data().has_mask_padding()) data.set_mask_padding(trained.data().mask_padding());
  data.set_shuffle(false);
  for (auto& [name, feature] : *data.mutable_features()) {
    ClearVocabularyFile(feature);
    ClearProcessor(feature);
  }
  job.mutable_model()->set_program(JoinPath(folder, job_files::kProgram));
  job.mutable_model()->add_weights(folder);
  *job.mutable_losses() = trained.losses();
  job.mutable_optimizer()->mutable_sgd();
  job.mutable_train()->set_batch_size(trained.eval().batch_size());
  job.mutable_train()->set_precision(trained.train().precision());
  job.mutable_train()->set_tf32(trained.train().tf32());
  // A model of version 1 lacks the field, and gets the default.
  if (trained.train().has_deterministic()) {
    job.mutable_train()->set_deterministic(trained.train().deterministic());
  }
  job.mutable_checkpoint()->set_enabled(false);
  return job;
}

}  // namespace gradmesh::checkpoint

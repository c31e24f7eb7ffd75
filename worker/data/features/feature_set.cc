#include "worker/data/features/feature_set.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/job/features.h"
#include "common/job/media.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"
#include "nlohmann/json.hpp"
#include "worker/data/features/extremes.h"
#include "worker/data/features/masked_labels.h"
#include "worker/data/hash.h"

namespace gradmesh::data {
namespace {

absl::Status AtFeature(const std::string& name, const absl::Status& status) {
  return absl::IsInvalidArgument(status) ? AtField(ChildPath("data.features", name), status)
                                         : status;
}

bool OptsOutOfModel(const v1::Feature& feature) {
  return feature.has_from_model() && !feature.from_model();
}

bool NeedsMarkers(const v1::DataSpec& spec, const std::string& owner) {
  return std::ranges::any_of(spec.features(), [&](const auto& entry) {
    const auto& [name, feature] = entry;
    if (feature.has_shifted()) return VocabularyOwner(spec, feature.shifted().of()) == owner;
    return (feature.text().start() || feature.text().end()) && VocabularyOwner(spec, name) == owner;
  });
}

// A layer's weights go by position, so each column that the model knows must stay where it was.
absl::Status CheckColumnsStay(const v1::Feature& before, const v1::Feature& now) {
  for (int i = 0; i < now.columns_size(); ++i) {
    const auto found = std::ranges::find(before.columns(), now.columns(i));
    if (found == before.columns().end() || before.columns_size() != now.columns_size() ||
        before.columns(i) == now.columns(i)) {
      continue;
    }
    return BadInput(Quoted(now.columns(i)), " is its column ", i + 1, ", but was column ",
                    found - before.columns().begin() + 1, " in the model of model.weights; keep ",
                    "that order, or set data.inputs_by_position to true");
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::FeatureSummary> MaskOf(const std::string& name, const v1::Feature::Mask& mask,
                                          const v1::FeatureSummary& source) {
  if (source.shape().empty() || (!source.is_list() && !mask.by_value())) {
    return BadInput(Quoted(mask.of()), " holds no lists, and so has no padding");
  }
  v1::FeatureSummary summary;
  summary.set_form(v1::FeatureSummary::IDS);
  *summary.mutable_shape() = source.shape();
  if (!mask.by_value()) summary.mutable_shape()->Truncate(1);
  summary.set_lengths_key(source.lengths_key());
  summary.set_longest_in_training(source.longest_in_training());
  summary.set_shortest(source.shortest());
  summary.set_is_list(source.is_list());
  Extremes extremes;
  for (const double value : {0, 1}) extremes.AddAt(value, "the mask " + Quoted(name), summary);
  return summary;
}

}  // namespace

int WantColumn(const std::string& name, ReadOptions& options) {
  const auto found = std::ranges::find(options.wanted, name);
  const auto position = static_cast<int>(found - options.wanted.begin());
  if (found == options.wanted.end()) options.wanted.push_back(name);
  return position;
}

absl::StatusOr<FeatureSet> FeatureSet::Create(FileSystem& files, const Request& request,
                                              const std::string& directory, ReadOptions& options) {
  FeatureSet set(files, request, directory);
  for (const std::string& name : request.features) {
    if (SourceOf(request.spec.features().at(name)).empty()) {
      GM_RETURN_IF_ERROR(AtFeature(name, set.Add(name, options)));
    }
  }
  return set;
}

void FeatureSet::Read(RowBlock& block, std::vector<FeatureChunk>& chunks) const {
  for (size_t i = 0; i < chunks.size(); ++i) {
    chunks[i].Clear();
    encoders_[i]->Read(block, chunks[i]);
  }
  for (size_t i = 0; i < chunks.size(); ++i) {
    const std::string& name = request_->UseOf(names_[i]).mask;
    if (name.empty()) continue;
    const v1::Feature& mask = request_->spec.features().at(name);
    const auto source = std::ranges::find(names_, mask.has_mask() ? mask.mask().of() : name);
    if (source == names_.end()) continue;
    MarkMaskedLabels(mask, request_->spec.features().at(*source), chunks[source - names_.begin()],
                     chunks[i]);
  }
}

// Returns what the trained model has learnt about a feature, or null if the feature cannot reuse
// it.
const v1::FeatureSummary* FeatureSet::Earlier(const std::string& name) const {
  if (!request_->model) return nullptr;
  const v1::ModelManifest& model = request_->model->manifest;
  const auto before = model.job().data().features().find(name);
  const auto summary = model.data().features().find(name);
  if (before == model.job().data().features().end() || summary == model.data().features().end()) {
    return nullptr;
  }
  const v1::Feature& now = request_->spec.features().at(name);
  const bool is_alike = now.kind_case() == before->second.kind_case() &&
                        now.number().scale() == before->second.number().scale() &&
                        now.number().missing() == before->second.number().missing() &&
                        std::ranges::equal(now.columns(), before->second.columns()) &&
                        WordOptions(now).buckets() == WordOptions(before->second).buckets();
  return is_alike && (request_->is_inference || !OptsOutOfModel(now)) ? &summary->second : nullptr;
}

// Returns null unless the model's vocabulary suits all the features that are to share it.
const v1::FeatureSummary* FeatureSet::EarlierVocabulary(const std::string& owner) const {
  const v1::FeatureSummary* earlier = Earlier(owner);
  if (earlier == nullptr || request_->is_inference) return earlier;
  const auto& before = request_->model->manifest.data().features();
  for (const auto& [name, feature] : request_->spec.features()) {
    if (!HasVocabulary(feature) || VocabularyOwner(request_->spec, name) != owner) continue;
    const bool had_other_words = before.contains(name) &&
                                 !before.at(name).vocabulary_owner().empty() &&
                                 before.at(name).vocabulary_owner() != earlier->vocabulary_owner();
    if (had_other_words || OptsOutOfModel(feature)) return nullptr;
  }
  return earlier;
}

// Without the model's statistics, its weights would get inputs on another scale than in training.
void FeatureSet::WarnOfStatisticsNotKept(const v1::ModelManifest& model,
                                         std::vector<std::string>& warnings) const {
  const auto& features = request_->spec.features();
  for (const std::string& name : FeatureNames(model.job().data())) {
    if (!model.job().data().features().at(name).number().has_scale()) continue;
    const auto now = features.find(name);
    if (now == features.end()) {
      warnings.push_back(absl::StrCat("no feature is named ", Quoted(name), ", so none keeps the ",
                                      "statistics that the model has under that name"));
    } else if (Earlier(name) == nullptr && !OptsOutOfModel(now->second)) {
      warnings.push_back(
          absl::StrCat("the feature ", Quoted(name), " differs from the model's, ",
                       "and so learns anew; if that is intended, give it from_model: false"));
    }
  }
}

absl::Status FeatureSet::Add(const std::string& name, ReadOptions& options) {
  const v1::Feature& feature = request_->spec.features().at(name);
  const FeatureUse& use = request_->UseOf(name);
  FeatureSetup setup = {.data = request_->spec,
                        .feature = feature,
                        .use = use,
                        .files = {*files_, directory_, name},
                        .missing_values = MissingValues(request_->spec),
                        .earlier = Earlier(name),
                        .is_inference = request_->is_inference};
  if (setup.is_inference && setup.earlier == nullptr) {
    return BadInput("the model was not trained with such a feature");
  }
  if (request_->model && !request_->spec.inputs_by_position()) {
    const auto& features = request_->model->manifest.job().data().features();
    if (const auto before = features.find(name); before != features.end()) {
      setup.earlier_feature = &before->second;
      GM_RETURN_IF_ERROR(CheckColumnsStay(before->second, feature));
    }
  }
  for (const std::string& column : ColumnsOf(feature)) {
    setup.columns.push_back(WantColumn(column, options));
    if ((feature.has_number() || feature.has_id()) && !feature.has_separator()) {
      options.numeric.insert(column);
    }
  }
  names_.push_back(name);
  if (HasVocabulary(feature)) {
    GM_ASSIGN_OR_RETURN(Vocabulary * vocabulary, VocabularyOf(name));
    encoders_.push_back(MakeWordEncoder(std::move(setup), *vocabulary));
  } else if (IsMedia(feature)) {
    const auto make = feature.has_image() ? MakeImageEncoder : MakeAudioEncoder;
    GM_ASSIGN_OR_RETURN(encoders_.emplace_back(), make(std::move(setup)));
  } else if (feature.has_sparse()) {
    encoders_.push_back(MakeSparseEncoder(std::move(setup)));
  } else if (feature.has_id()) {
    int64_t& largest_known = largest_known_ids_[use.sized_with.empty() ? name : use.sized_with];
    encoders_.push_back(MakeIdEncoder(std::move(setup), largest_known));
  } else {
    encoders_.push_back(MakeNumberEncoder(std::move(setup)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Vocabulary*> FeatureSet::VocabularyOf(const std::string& name) {
  const std::string owner = VocabularyOwner(request_->spec, name);
  if (vocabularies_.contains(owner)) return &vocabularies_.at(owner);
  const v1::Feature& feature = request_->spec.features().at(owner);
  Vocabulary::Options options = {owner, WordOptions(feature), feature.has_label(),
                                 NeedsMarkers(request_->spec, owner)};
  const v1::DataSpec& spec = request_->spec;
  const v1::ModelManifest& model =
      request_->model ? request_->model->manifest : v1::ModelManifest::default_instance();
  // A model of version 1 tells spellings apart only by a former default, so inference also accepts
  // other spellings.
  const bool forgives = request_->is_inference && model.version() == 1;
  options.merges_spellings = !feature.has_text() && (!spec.categories_by_spelling() || forgives);
  options.was_hashed_by_spelling = options.limits.has_buckets() &&
                                   model.job().data().categories_by_spelling() &&
                                   !spec.has_categories_by_spelling();
  if (!spec.sort_classes()) options.use = request_->UseOf(owner);
  const v1::FeatureSummary* earlier =
      options.limits.has_vocabulary() ? nullptr : EarlierVocabulary(owner);
  if (earlier != nullptr && options.has_markers && !earlier->has_markers()) {
    return BadInput("the model's vocabulary has no start and end tokens; set from_model to false");
  }
  if (earlier != nullptr) options.has_markers = earlier->has_markers();
  Vocabulary& vocabulary = vocabularies_.try_emplace(owner, options).first->second;
  if (options.limits.has_vocabulary()) {
    GM_RETURN_IF_ERROR(
        vocabulary.ReadFile(*files_, options.limits.vocabulary(), request_->spec.encoding()));
  } else if (earlier != nullptr && !options.limits.has_buckets()) {
    const auto words = request_->model->vocabularies.find(earlier->vocabulary_owner());
    if (words == request_->model->vocabularies.end()) {
      return BadInput("the model hashed its words, and has no vocabulary; give the same buckets");
    }
    vocabulary.Fix(words->second);
  }
  return &vocabulary;
}

absl::Status FeatureSet::Finish(v1::DataSummary& summary, std::vector<std::string>& warnings) {
  if (request_->model && !request_->is_inference) {
    WarnOfStatisticsNotKept(request_->model->manifest, warnings);
  }
  nlohmann::json all_words = nlohmann::json::object();
  for (auto& [owner, vocabulary] : vocabularies_) {
    GM_RETURN_IF_ERROR(AtFeature(owner, vocabulary.Finish(warnings)));
    // Inference reads the vocabularies from its model's folder, so they are not copied.
    if (!vocabulary.words().empty() && !request_->is_inference) {
      all_words[owner] = vocabulary.words();
    }
  }
  const std::string text = all_words.dump();
  GM_RETURN_IF_ERROR(WriteFile(*files_, JoinPath(directory_, job_files::kVocabularies), text));
  Fingerprint fingerprint;
  fingerprint.AddPart(text);

  auto& features = *summary.mutable_features();
  for (size_t i = 0; i < names_.size(); ++i) {
    const absl::StatusOr<v1::FeatureSummary> encoded = encoders_[i]->Finish(warnings);
    GM_RETURN_IF_ERROR(AtFeature(names_[i], encoded.status()));
    features[names_[i]] = *encoded;
    for (const auto* numbers : {&encoded->offset(), &encoded->scale(), &encoded->fill()}) {
      for (const double number : *numbers) fingerprint.AddPart(FormatNumber(number));
    }
    if (encoded->has_image()) fingerprint.AddPart(ToJson(encoded->image()));
    if (encoded->has_audio()) fingerprint.AddPart(ToJson(encoded->audio()));
  }
  summary.set_encoding_digest(fingerprint.Finish());
  for (const std::string& name : request_->features) {
    const v1::Feature& feature = request_->spec.features().at(name);
    if (SourceOf(feature).empty()) continue;
    absl::StatusOr<v1::FeatureSummary> derived = features.at(SourceOf(feature));
    if (feature.has_mask()) derived = MaskOf(name, feature.mask(), *derived);
    GM_RETURN_IF_ERROR(AtFeature(name, derived.status()));
    // A shifted text is an input, even if its source is padded as labels are.
    derived->set_pad_value(kPaddingId);
    features[name] = *derived;
  }
  return request_->is_inference ? CheckLengths(summary) : absl::OkStatus();
}

// A Program may rely on lengths that were equal in training.
absl::Status FeatureSet::CheckLengths(const v1::DataSummary& summary) const {
  std::map<uint64_t, std::string> first_with;
  for (const std::string& name : names_) {
    const uint64_t key = Earlier(name)->lengths_key();
    if (key == 0) continue;
    const std::string& first = first_with.try_emplace(key, name).first->second;
    if (summary.features().at(name).lengths_key() == summary.features().at(first).lengths_key()) {
      continue;
    }
    return BadInput("in each row of training, ", Quoted(first), " was as long as ", Quoted(name),
                    ", and the model needs that; here they differ");
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::data

#include "common/job/resolve.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/limits.h"
#include "common/job/media.h"
#include "common/job/reflection.h"
#include "common/job/rules.h"
#include "common/storage/job_files.h"

namespace gradmesh {
namespace {

constexpr size_t kLongestName = 200;

// Unnamed layers are named as in Keras: dense, dense_1 and so on.
absl::Status NameLayers(const v1::DataSpec& data, v1::ModelSpec& model) {
  std::set<std::string> names;
  for (int i = 0; i < model.layers_size(); ++i) {
    const v1::Layer& layer = model.layers(i);
    if (!layer.has_name()) continue;
    const std::string path = ChildPath(ItemPath("model.layers", i), "name");
    if (layer.name().empty() || layer.name().find_first_of("/.") != std::string::npos) {
      return BadField(path, "found ", Quoted(layer.name()),
                      ", but a layer's name must not be empty or contain \"/\" or \".\"");
    }
    if (!names.insert(layer.name()).second) {
      return BadField(path, "an earlier layer is also named ", Quoted(layer.name()),
                      "; give each its own name");
    }
  }
  std::map<std::string, int> counts;
  for (v1::Layer& layer : *model.mutable_layers()) {
    const std::string kind = KindName(layer);
    while (!layer.has_name()) {
      const int number = counts[kind]++;
      const std::string name = number == 0 ? kind : absl::StrCat(kind, "_", number);
      if (!data.features().contains(name) && names.insert(name).second) layer.set_name(name);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckKnown(const std::string& path, std::string_view what, const std::string& name,
                        const std::vector<std::string>& known) {
  if (std::ranges::count(known, name) > 0) return absl::OkStatus();
  return BadField(path, "there is no ", what, " named ", Quoted(name), "; ", Suggest(name, known));
}

absl::Status CheckAttachments(const v1::ModelSpec& model) {
  std::set<std::string> names;
  for (int i = 0; i < model.attachments_size(); ++i) {
    const std::string name = FileName(model.attachments(i));
    if (!job_files::IsFreeName(name) || !names.insert(name).second) {
      return BadField(ItemPath("model.attachments", i), "the name ", Quoted(name),
                      " is taken in a job's folder; rename the file");
    }
  }
  return absl::OkStatus();
}

absl::Status ResolveModel(v1::JobSpec& spec) {
  v1::ModelSpec& model = *spec.mutable_model();
  if (model.layers().empty() != model.has_program()) {
    return BadField("model", "a model has either \"layers\" or \"program\", but found ",
                    model.has_program() ? "both" : "neither");
  }
  GM_RETURN_IF_ERROR(CheckAttachments(model));
  GM_RETURN_IF_ERROR(NameLayers(spec.data(), model));
  std::vector<std::string> known = FeatureNames(spec.data());
  std::set<std::string> layers;
  for (int i = 0; i < model.layers_size(); ++i) {
    v1::Layer& layer = *model.mutable_layers(i);
    const std::string path = ChildPath(ItemPath("model.layers", i), "inputs");
    if (layer.inputs().empty()) {
      if (i == 0) {
        return BadField(path, "the first layer must name the features that it reads; ",
                        Suggest("", known));
      }
      layer.add_inputs(model.layers(i - 1).name());
    }
    for (const std::string& input : layer.inputs()) {
      // An input such as "lstm.h" names a layer's state. Building the layer checks that it has one.
      const bool is_state = layers.contains(input.substr(0, input.find('.')));
      if (!is_state) GM_RETURN_IF_ERROR(CheckKnown(path, "feature or earlier layer", input, known));
    }
    known.push_back(layer.name());
    layers.insert(layer.name());
  }
  return absl::OkStatus();
}

absl::Status ResolveLoss(const v1::JobSpec& spec, v1::LossSpec& loss, const std::string& path) {
  const std::vector<std::string> features = FeatureNames(spec.data());
  if (!loss.has_output() && !spec.model().layers().empty()) {
    loss.set_output(spec.model().layers().rbegin()->name());
  }
  // Beside the loss of an exported module, a label and a prediction serve only the metrics.
  const bool measures_own_loss =
      spec.model().has_program() && !loss.has_loss() && !loss.metrics().empty();
  if (loss.has_prediction() && !measures_own_loss) {
    return BadField(ChildPath(path, "prediction"), "this is for the \"metrics\" of a Program's ",
                    "output that is itself the loss, and so has no \"loss\"");
  }
  if (loss.has_label() != loss.has_loss() && !measures_own_loss) {
    return BadField(path, "found \"", loss.has_label() ? "label" : "loss", "\" without \"",
                    loss.has_label() ? "loss" : "label",
                    "\"; give both, or neither if the output is itself the loss");
  }
  if (loss.has_label()) {
    GM_RETURN_IF_ERROR(CheckKnown(ChildPath(path, "label"), "feature", loss.label(), features));
  } else if (!loss.metrics().empty() && !measures_own_loss) {
    return BadField(ChildPath(path, "metrics"), "metrics need a \"label\" to compare with");
  }
  if (!loss.has_sample_weight()) return absl::OkStatus();
  return CheckKnown(ChildPath(path, "sample_weight"), "feature", loss.sample_weight(), features);
}

// Names the metrics. Returns, for each name in an evaluation's record, whether larger is better.
absl::StatusOr<std::map<std::string, bool>> NameMetrics(v1::JobSpec& spec) {
  std::map<std::string, bool> rises = {{"loss", false}};
  for (int i = 0; i < spec.losses_size(); ++i) {
    for (v1::Metric& metric : *spec.mutable_losses(i)->mutable_metrics()) {
      if (!metric.has_name()) metric.set_name(KindName(metric));
      const std::string name = MetricPrefix(spec, spec.losses(i)) + metric.name();
      const bool is_error = metric.has_mse() || metric.has_rmse() || metric.has_mae() ||
                            metric.has_mape() || metric.has_msle() || metric.has_perplexity() ||
                            metric.has_crossentropy();
      if (rises.emplace(name, !is_error).second) continue;
      return BadField(ChildPath(ItemPath("losses", i), "metrics"), "there is already a metric ",
                      Quoted(name), "; give this one another \"name\"");
    }
  }
  return rises;
}

absl::Status ResolveEvaluation(v1::JobSpec& spec) {
  if (!spec.eval().has_batch_size()) spec.mutable_eval()->set_batch_size(spec.train().batch_size());
  GM_ASSIGN_OR_RETURN(const auto rises, NameMetrics(spec));
  if (!spec.train().has_early_stopping()) return absl::OkStatus();
  if (spec.data().eval().empty() && !spec.data().has_eval_fraction()) {
    return BadField("train.early_stopping",
                    "this needs evaluations; give data.eval or data.eval_fraction");
  }
  v1::EarlyStopping& stopping = *spec.mutable_train()->mutable_early_stopping();
  std::vector<std::string> names;
  names.reserve(rises.size());
  for (const auto& [name, rising] : rises) names.push_back(name);
  GM_RETURN_IF_ERROR(
      CheckKnown("train.early_stopping.monitor", "metric", stopping.monitor(), names));
  if (!stopping.has_mode()) stopping.set_mode(rises.at(stopping.monitor()) ? "max" : "min");
  return absl::OkStatus();
}

absl::Status CheckSchedule(const v1::OptimizerSpec& optimizer, const std::string& path) {
  if (!optimizer.schedule().has_piecewise_constant_decay()) return absl::OkStatus();
  const auto& pieces = optimizer.schedule().piecewise_constant_decay();
  if (pieces.values_size() == pieces.boundaries_size() + 1 &&
      std::ranges::is_sorted(pieces.boundaries())) {
    return absl::OkStatus();
  }
  return BadField(ChildPath(path, "schedule"), "found ", pieces.values_size(),
                  " values and the boundaries ", FormatShape(pieces.boundaries()),
                  ", but boundaries must ascend, and there must be one more value than boundaries");
}

// This must run before ApplyRules, which gives Keras's defaults to the fields that are still unset.
absl::Status ApplyTorchDefaults(v1::OptimizerSpec& optimizer, const std::string& path) {
  if (optimizer.has_ftrl() || optimizer.has_lamb() || optimizer.has_lion()) {
    return BadField(path, "PyTorch has no ", KindName(optimizer), "; use the convention keras");
  }
  for (int i = 0; i < optimizer.groups_size(); ++i) {
    GM_RETURN_IF_ERROR(
        ApplyTorchDefaults(*optimizer.mutable_groups(i), ItemPath(ChildPath(path, "groups"), i)));
  }
  if (KindName(optimizer).empty()) return absl::OkStatus();
  google::protobuf::Message& options = *optimizer.GetReflection()->MutableMessage(
      &optimizer, v1::OptimizerSpec::descriptor()->FindFieldByName(KindName(optimizer)));
  for (int i = 0; i < options.GetDescriptor()->field_count(); ++i) {
    const google::protobuf::FieldDescriptor& field = *options.GetDescriptor()->field(i);
    if (RuleOf(field).has_in_torch() && !options.GetReflection()->HasField(options, &field)) {
      GM_RETURN_IF_ERROR(SetScalar(options, field, RuleOf(field).in_torch()));
    }
  }
  return absl::OkStatus();
}

absl::Status ResolveOptimizer(v1::OptimizerSpec& optimizer) {
  if (KindName(optimizer).empty()) {
    return BadField(
        "optimizer", "one of these keys is needed: ",
        absl::StrJoin(FieldNames(*v1::OptimizerSpec::descriptor()->real_oneof_decl(0)), ", "));
  }
  if (optimizer.has_match() || optimizer.has_trainable()) {
    return BadField("optimizer", "\"match\" and \"trainable\" belong in an item of \"groups\"");
  }
  if (!optimizer.has_sparse_updates()) optimizer.set_sparse_updates("exact");
  if (!optimizer.has_convention()) optimizer.set_convention("keras");
  if (!optimizer.has_slot_type()) optimizer.set_slot_type("float32");
  for (int i = 0; i < optimizer.groups_size(); ++i) {
    const v1::OptimizerSpec& group = optimizer.groups(i);
    const std::string path = ItemPath("optimizer.groups", i);
    if (!group.has_match()) return BadField(path, "a group needs the key \"match\"");
    if (!group.groups().empty() || group.clipping_case() != v1::OptimizerSpec::CLIPPING_NOT_SET ||
        group.has_convention() || group.has_slot_type()) {
      return BadField(path,
                      "\"convention\", \"slot_type\", clipping and \"groups\" are for the whole "
                      "job, not for a group");
    }
    GM_RETURN_IF_ERROR(CheckSchedule(group, path));
  }
  return CheckSchedule(optimizer, "optimizer");
}

// Afterwards the number of ranks is set, and a mesh has no axis of -1.
absl::Status ResolveRanks(v1::JobSpec& spec) {
  v1::ResourceSpec& resources = *spec.mutable_resources();
  if (!spec.layout().has_mesh()) {
    if (!resources.has_ranks()) resources.set_ranks(1);
    return absl::OkStatus();
  }
  v1::LayoutSpec::Axes& mesh = *spec.mutable_layout()->mutable_mesh();
  const std::string text = absl::StrCat("data=", mesh.data(), ",model=", mesh.model());
  if (mesh.data() == 0 || mesh.model() == 0 || (mesh.data() < 0 && mesh.model() < 0)) {
    return BadField("layout.mesh", "found ", text,
                    ", but an axis must have a size of at least 1, and only one may be -1");
  }
  const int product = mesh.data() * mesh.model();
  const int stated = std::abs(product);
  if (stated > kMostRanks) {
    return BadField("layout.mesh", text, " has ", stated, " ranks; the limit is ", kMostRanks);
  }
  if (!resources.has_ranks()) resources.set_ranks(stated);
  if (product > 0 ? resources.ranks() != stated : resources.ranks() % stated != 0) {
    return BadField("layout.mesh", text, " needs ", product > 0 ? "" : "a multiple of ",
                    Counted(stated, "rank"), ", but the job asks for ", resources.ranks());
  }
  if (mesh.data() < 0) mesh.set_data(resources.ranks() / stated);
  if (mesh.model() < 0) mesh.set_model(resources.ranks() / stated);
  return absl::OkStatus();
}

absl::Status CheckApply(const v1::JobSpec& spec) {
  const v1::DataSpec& data = spec.data();
  if (!spec.has_apply() || (spec.model().has_program() && !spec.model().weights().empty() &&
                            data.eval().empty() && !data.has_eval_fraction() && !data.shuffle())) {
    return absl::OkStatus();
  }
  return BadField("apply",
                  "this needs the program and the weights of a trained model, and its rows ",
                  "in data.train, unshuffled; gradmesh predict and gradmesh eval make such a job");
}

absl::Status CheckMinRanks(const v1::JobSpec& spec) {
  const v1::ResourceSpec& resources = spec.resources();
  if (resources.min_ranks() <= resources.ranks()) return absl::OkStatus();
  return BadField("resources.min_ranks", "found ", resources.min_ranks(), ", but the job has only ",
                  Counted(resources.ranks(), "rank"));
}

}  // namespace

absl::StatusOr<v1::JobSpec> ResolveJob(v1::JobSpec spec) {
  GM_RETURN_IF_ERROR(CheckLimits(spec));
  GM_RETURN_IF_ERROR(AtField("version", CheckFormatVersion("job", spec.version(), kJobVersion)));
  if (spec.optimizer().convention() == "torch") {
    GM_RETURN_IF_ERROR(ApplyTorchDefaults(*spec.mutable_optimizer(), "optimizer"));
  }
  GM_RETURN_IF_ERROR(ApplyRules(spec));
  if (spec.name().empty() || spec.name().size() > kLongestName) {
    return BadField("name", "found ", Quoted(spec.name()), ", but a name has 1 to ", kLongestName,
                    " bytes");
  }
  GM_RETURN_IF_ERROR(ResolveData(*spec.mutable_data()));
  AttachProcessors(spec);
  GM_RETURN_IF_ERROR(ResolveModel(spec));
  for (int i = 0; i < spec.losses_size(); ++i) {
    GM_RETURN_IF_ERROR(ResolveLoss(spec, *spec.mutable_losses(i), ItemPath("losses", i)));
  }
  GM_RETURN_IF_ERROR(ResolveOptimizer(*spec.mutable_optimizer()));
  GM_RETURN_IF_ERROR(ResolveEvaluation(spec));
  if (spec.train().length_case() == v1::TrainSpec::LENGTH_NOT_SET) {
    spec.mutable_train()->set_epochs(1);
  }
  GM_RETURN_IF_ERROR(ResolveRanks(spec));
  GM_RETURN_IF_ERROR(CheckMinRanks(spec));
  GM_RETURN_IF_ERROR(CheckApply(spec));
  return spec;
}

std::vector<NamedPath> PathsOf(const v1::JobSpec& spec) {
  std::vector<NamedPath> paths;
  if (spec.model().has_program()) paths.push_back({"model.program", spec.model().program()});
  for (const auto& [field, list] : {std::pair{"data.train", &spec.data().train()},
                                    {"data.eval", &spec.data().eval()},
                                    {"model.weights", &spec.model().weights()},
                                    {"model.attachments", &spec.model().attachments()}}) {
    for (int i = 0; i < list->size(); ++i) paths.push_back({ItemPath(field, i), list->Get(i)});
  }
  for (const std::string& name : FeatureNames(spec.data())) {
    const v1::Feature::Text options = WordOptions(spec.data().features().at(name));
    if (options.has_vocabulary()) {
      paths.push_back({ChildPath("data.features", name), options.vocabulary()});
    }
    const std::string processor = ProcessorOf(spec.data().features().at(name));
    if (!processor.empty()) paths.push_back({ChildPath("data.features", name), processor});
  }
  return paths;
}

std::string MetricPrefix(const v1::JobSpec& spec, const v1::LossSpec& loss) {
  return spec.losses_size() > 1 && loss.has_output() ? loss.output() + "_" : "";
}

}  // namespace gradmesh

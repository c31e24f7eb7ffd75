#include "common/system/metrics/samples.h"

#include "absl/strings/str_cat.h"
#include "prometheus/text_serializer.h"

namespace gradmesh {

void Samples::Add(std::string_view name, std::string_view help, Labels labels, double value) {
  auto found = families_.find(name);
  if (found == families_.end()) {
    const auto type =
        name.ends_with("_total") ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
    found = families_
                .emplace(name, prometheus::MetricFamily{absl::StrCat("gradmesh_", name),
                                                        std::string(help), type})
                .first;
  }
  prometheus::ClientMetric& metric = found->second.metric.emplace_back();
  metric.label = std::move(labels);
  metric.gauge.value = metric.counter.value = value;
}

void Samples::RemoveLabel(std::string_view name) {
  for (auto& [family_name, family] : families_) {
    for (prometheus::ClientMetric& metric : family.metric) {
      std::erase_if(metric.label, [&](const auto& label) { return label.name == name; });
    }
  }
}

std::string Samples::Format() && {
  std::vector<prometheus::MetricFamily> families;
  families.reserve(families_.size());
  for (auto& [name, family] : families_) families.push_back(std::move(family));
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace gradmesh

// Collects metrics for Prometheus.

#ifndef GRADMESH_COMMON_SYSTEM_METRICS_SAMPLES_H_
#define GRADMESH_COMMON_SYSTEM_METRICS_SAMPLES_H_

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "prometheus/metric_family.h"

namespace gradmesh {

using Labels = std::vector<prometheus::ClientMetric::Label>;

inline Labels With(Labels labels, std::string name, std::string value) {
  labels.push_back({std::move(name), std::move(value)});
  return labels;
}

// The series of one scrape. Each scrape builds them anew from the current state, so none goes
// stale. The class is not thread-safe.
class Samples {
 public:
  // Adds a sample, with "gradmesh_" before its name. A name that ends in "_total" is a counter, and
  // any other is a gauge.
  void Add(std::string_view name, std::string_view help, Labels labels, double value);

  // Takes a label from all samples. Their other labels must tell them apart.
  void RemoveLabel(std::string_view name);

  // Returns the samples in Prometheus's text format.
  std::string Format() &&;

 private:
  std::map<std::string, prometheus::MetricFamily, std::less<>> families_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_METRICS_SAMPLES_H_

#include "common/job/difference.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "google/protobuf/util/message_differencer.h"

namespace gradmesh {
namespace {

using google::protobuf::util::MessageDifferencer;

constexpr size_t kLongestDifference = 300;

class IgnoredFields final : public MessageDifferencer::IgnoreCriteria {
 public:
  explicit IgnoredFields(std::function<bool(const google::protobuf::FieldDescriptor&)> picks)
      : picks_(std::move(picks)) {}

  bool IsIgnored(const google::protobuf::Message& /*before*/,
                 const google::protobuf::Message& /*now*/,
                 const google::protobuf::FieldDescriptor* field,
                 const std::vector<MessageDifferencer::SpecificField>& /*parents*/) override {
    return picks_ && picks_(*field);
  }

 private:
  const std::function<bool(const google::protobuf::FieldDescriptor&)> picks_;
};

}  // namespace

std::string FirstDifference(
    const v1::JobSpec& before, const v1::JobSpec& now,
    std::function<bool(const google::protobuf::FieldDescriptor&)> is_ignored) {
  std::string report;
  {
    MessageDifferencer differencer;
    differencer.AddIgnoreCriteria(std::make_unique<IgnoredFields>(std::move(is_ignored)));
    differencer.set_report_ignores(false);
    differencer.ReportDifferencesToString(&report);
    if (differencer.Compare(before, now)) return "";
  }
  return report.substr(0, std::min(report.find('\n'), kLongestDifference));
}

}  // namespace gradmesh

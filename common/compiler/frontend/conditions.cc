#include "common/compiler/frontend/conditions.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/ir/sizes.h"

namespace gradmesh {
namespace {

// The coordinator checks under its lock, so it reads at most about this many characters of
// expressions. That covers every combination of sizes unless there are hundreds of thousands.
constexpr double kMostCharactersRead = 1 << 24;

// Holds the values that one size takes over a job's batches.
struct SizeRange {
  int64_t least = 1;
  int64_t most = 1;
  // Sizes with the same key, unless it is 0, are equal in every batch.
  uint64_t lengths_key = 0;
};

// Maps the name that conditions have for a size to its range. An input that is not fed has none.
using SizeRanges = std::map<std::string, std::optional<SizeRange>>;

std::optional<SizeRange> RangeInData(const v1::FeatureSummary& summary, int dimension) {
  if (dimension > summary.shape_size()) return std::nullopt;
  const int64_t most = summary.shape(dimension - 1);
  if (dimension > 1 || summary.lengths_key() == 0) return SizeRange{most, most};
  // An empty row runs with one position of padding.
  return SizeRange{std::min(std::max<int64_t>(1, summary.shortest()), most), most,
                   summary.lengths_key()};
}

// Generation feeds a decoder its own tokens, one more in each pass.
SizeRange RangeInGeneration(const v1::JobSpec& spec, const v1::Dimension& trained) {
  if (trained.symbol().empty()) return {trained.size(), trained.size()};
  return {1, spec.apply().has_max_tokens() ? spec.apply().max_tokens() : trained.size()};
}

bool IsGenerated(const v1::JobSpec& spec, const std::string& name) {
  const auto found = spec.data().features().find(name);
  return spec.apply().generate() && found != spec.data().features().end() &&
         found->second.has_shifted();
}

SizeRanges FindSizeRanges(const v1::JobSpec& spec, const v1::Graph& graph,
                          const v1::DataSummary& data) {
  SizeRanges ranges;
  ranges[std::string(kRowsSymbol)] =
      SizeRange{1, std::max<int64_t>({1, spec.train().batch_size(), spec.eval().batch_size()})};
  for (const v1::Value& value : graph.values()) {
    for (int d = 1; value.has_feature() && d < value.shape_size(); ++d) {
      std::optional<SizeRange>& range = ranges[absl::StrCat(value.feature(), ".shape[", d, "]")];
      if (d == 1 && IsGenerated(spec, value.feature())) {
        range = RangeInGeneration(spec, value.shape(1));
      } else if (data.features().contains(value.feature())) {
        range = RangeInData(data.features().at(value.feature()), d);
      }
    }
  }
  return ranges;
}

// A SizeGroup names sizes that are equal in every batch.
struct SizeGroup {
  SizeRange range;
  std::vector<std::string> names;
};

std::vector<SizeGroup> GroupSizes(const std::vector<std::string>& names, const SizeRanges& ranges) {
  std::vector<SizeGroup> groups;
  for (const std::string& name : names) {
    const SizeRange range = ranges.at(name).value_or(SizeRange());
    const auto same = std::ranges::find_if(groups, [&](const SizeGroup& group) {
      return range.lengths_key != 0 && group.range.lengths_key == range.lengths_key;
    });
    if (same == groups.end()) {
      groups.push_back({range, {name}});
    } else {
      same->names.push_back(name);
    }
  }
  return groups;
}

// Returns false, with the offending values in `sizes`, if the expression fails for a combination.
// The search tries at most `per_end` values at each end of a size's range.
bool HoldsThroughout(const std::string& expression, std::span<const SizeGroup> groups,
                     int64_t per_end, std::map<std::string, Dim>& sizes) {
  if (groups.empty()) return Holds(expression, sizes);
  const SizeRange& range = groups[0].range;
  for (int64_t size = range.most; size >= range.least; --size) {
    if (range.most - size == per_end) size = std::min(size, range.least + per_end - 1);
    for (const std::string& name : groups[0].names) sizes.insert_or_assign(name, Dim(size));
    if (!HoldsThroughout(expression, groups.subspan(1), per_end, sizes)) return false;
  }
  return true;
}

absl::Status CheckCondition(const v1::Condition& condition, const SizeRanges& ranges,
                            double most_combinations) {
  const std::string expression = Printable(condition.expression());
  const std::vector<std::string> names = NamesIn(condition.expression());
  for (const std::string& name : names) {
    if (!ranges.contains(name)) {
      return BadInput("the condition ", expression, " names ", Quoted(name),
                      ", which is no size of an input");
    }
    if (!ranges.at(name)) return absl::OkStatus();
  }
  const std::vector<SizeGroup> groups = GroupSizes(names, ranges);
  const auto varying = std::ranges::count_if(
      groups, [](const SizeGroup& group) { return group.range.least < group.range.most; });
  constexpr int kMostVaryingSizes = 8;
  if (varying > kMostVaryingSizes) {
    return BadInput("the condition ", expression, " has more than ", kMostVaryingSizes,
                    " sizes that vary");
  }
  const double per_size = std::pow(most_combinations, 1 / std::max<double>(1, varying));
  std::map<std::string, Dim> sizes;
  if (HoldsThroughout(condition.expression(), groups, std::max<int64_t>(1, per_size / 2), sizes)) {
    return absl::OkStatus();
  }
  std::vector<std::string> found;
  for (const SizeGroup& group : groups) {
    const std::string& name = group.names[0];
    found.push_back(absl::StrCat(Printable(name), " = ", sizes.at(name).size));
    if (group.range.least < group.range.most) {
      absl::StrAppend(&found.back(), " (its lengths are from ", group.range.least, " to ",
                      group.range.most, ")");
    }
  }
  return BadInput("the exported Program matches the module only if ", expression, ", because of ",
                  Printable(condition.place()), ", but a batch of this data can have ",
                  absl::StrJoin(found, " and "),
                  ". If the module itself takes such sizes, export it with an example of them. "
                  "Otherwise cut, pad or resize the data to fit");
}

}  // namespace

absl::Status CheckConditions(const v1::JobSpec& spec, const v1::Program& program,
                             const v1::DataSummary& data) {
  constexpr int kMostConditions = 1000;
  if (program.conditions().empty()) return absl::OkStatus();
  if (program.conditions_size() > kMostConditions) {
    return BadInput("it has ", Counted(program.conditions_size(), "condition"),
                    ", and the limit is ", FormatCount(kMostConditions));
  }
  size_t characters = 1;
  for (const v1::Condition& condition : program.conditions()) {
    characters += condition.expression().size();
  }
  const SizeRanges ranges = FindSizeRanges(spec, program.graph(), data);
  for (const v1::Condition& condition : program.conditions()) {
    GM_RETURN_IF_ERROR(CheckCondition(condition, ranges, kMostCharactersRead / characters));
  }
  return absl::OkStatus();
}

}  // namespace gradmesh

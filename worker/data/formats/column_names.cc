#include "worker/data/formats/column_names.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "unicode/normalizer2.h"

namespace gradmesh::data {
namespace {

// Returns, for each wanted name, the positions of the columns that it may mean.
std::vector<std::vector<int>> Candidates(const std::vector<std::string>& wanted,
                                         const std::vector<std::string>& present) {
  const std::set<std::string_view> claimed(wanted.begin(), wanted.end());
  absl::flat_hash_map<std::string, std::vector<int>> exact;
  absl::flat_hash_map<std::string, std::vector<int>> loose;
  for (int i = 0; i < std::ssize(present); ++i) {
    (claimed.contains(present[i]) ? exact[present[i]] : loose[LooseName(present[i])]).push_back(i);
  }
  loose.erase("");
  std::vector<std::vector<int>> candidates;
  candidates.reserve(wanted.size());
  for (const std::string& name : wanted) {
    candidates.push_back(exact.contains(name) ? exact[name] : loose[LooseName(name)]);
  }
  return candidates;
}

}  // namespace

std::string LooseName(std::string_view name) {
  name = absl::StripPrefix(Trimmed(name), "#");
  std::string loose;
  if (std::ranges::all_of(name, [](char letter) { return absl::ascii_isascii(letter); })) {
    loose = absl::AsciiStrToLower(name);
  } else {
    UErrorCode error = U_ZERO_ERROR;
    icu::StringByteSink sink(&loose);
    icu::Normalizer2::getNFKCCasefoldInstance(error)->normalizeUTF8(0, name, sink, nullptr, error);
  }
  std::erase_if(loose, [](char letter) {
    return absl::ascii_isspace(letter) || letter == '_' || letter == '-';
  });
  return loose;
}

int CountFound(const std::vector<std::string>& wanted, const std::vector<std::string>& present) {
  return static_cast<int>(std::ranges::count_if(Candidates(wanted, present),
                                                [](const auto& found) { return !found.empty(); }));
}

absl::StatusOr<std::vector<int>> FindColumns(const ReadOptions& options,
                                             const std::vector<std::string>& present,
                                             FileFacts& file) {
  if (present.size() > kMostColumns) {
    return BadInput("there are more columns than the limit of ", FormatCount(kMostColumns));
  }
  std::vector<int> positions;
  std::vector<const std::string*> taken_by(present.size());
  for (const std::vector<int>& found : Candidates(options.wanted, present)) {
    const std::string& name = options.wanted[positions.size()];
    if (found.empty()) {
      return BadInput("there is no column ", Quoted(name), "; ", Suggest(name, present));
    }
    if (found.size() > 1) {
      return BadInput(found.size(), " columns are named ", Quoted(name),
                      " or the like; rename one");
    }
    if (const std::string* other = std::exchange(taken_by[found[0]], &name)) {
      return BadInput("the column ", Quoted(present[found[0]]), " could be ", Quoted(*other),
                      " or ", Quoted(name), "; write its name exactly as the file has it");
    }
    positions.push_back(found[0]);
  }
  file.columns = options.wanted;
  for (int i = 0; options.wants_all && i < std::ssize(present); ++i) {
    if (taken_by[i] != nullptr) continue;
    positions.push_back(i);
    file.columns.push_back(present[i]);
  }
  return positions;
}

}  // namespace gradmesh::data

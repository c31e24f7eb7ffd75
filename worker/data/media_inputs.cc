#include "worker/data/media_inputs.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/job/media.h"
#include "common/job/path_tree.h"
#include "common/job/reflection.h"
#include "re2/re2.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kUsualMediaBytes = 100'000;

bool IsTableName(const std::string& path) {
  static const LazyRE2 table = {R"((?i)\.(csv|tsv|jsonl|ndjson|parquet|npz|arrow|gz|zst)$)",
                                RE2::Latin1};
  return RE2::PartialMatch(path, *table);
}

bool IsMetadataTable(const InputFile& input) {
  return FileName(input.path).starts_with("metadata.") && IsTableName(input.path);
}

// File managers leave these in folders of images.
bool IsSystemFile(const std::string& path) {
  static const LazyRE2 name = {R"((?i)/((eh)?thumbs\.db|desktop\.ini|icon\r)$|:Zone\.Identifier$)",
                               RE2::Latin1};
  return RE2::PartialMatch(path, *name);
}

// Returns the kind of the job's features if they have only one, and else the commoner kind.
MediaKind KindToRead(const v1::DataSpec& spec, std::span<const std::optional<MediaKind>> kinds) {
  std::set<MediaKind> read;
  for (const auto& [name, feature] : spec.features()) {
    if (IsMedia(feature)) read.insert(feature.has_image() ? MediaKind::kImage : MediaKind::kAudio);
  }
  if (read.size() == 1) return *read.begin();
  const auto count = [&](MediaKind kind) { return std::ranges::count(kinds, std::optional(kind)); };
  return count(MediaKind::kAudio) > count(MediaKind::kImage) ? MediaKind::kAudio
                                                             : MediaKind::kImage;
}

// Appends the inputs that the files of one entry of the job stand for.
absl::Status AddEntry(FileSystem& files, const v1::DataSpec& spec, std::span<const InputFile> entry,
                      std::vector<InputFile>& inputs) {
  std::vector<std::optional<MediaKind>> kinds;
  for (const InputFile& input : entry) {
    GM_ASSIGN_OR_RETURN(kinds.emplace_back(), MediaKindOfFile(files, input.path));
  }
  const int64_t media =
      std::ranges::count_if(kinds, [](const auto& kind) { return kind.has_value(); });
  const int64_t tables = std::ranges::count_if(entry, IsTableName, &InputFile::path);
  if (media > 0 && std::ranges::any_of(entry, IsMetadataTable)) {
    std::ranges::copy_if(entry, std::back_inserter(inputs), IsMetadataTable);
    return absl::OkStatus();
  }
  if (media == 0 || media < tables) {
    inputs.insert(inputs.end(), entry.begin(), entry.end());
    return absl::OkStatus();
  }
  const auto folder = std::make_shared<MediaFolder>();
  folder->kind = KindToRead(spec, kinds);
  for (size_t i = 0; i < entry.size(); ++i) {
    if (IsSystemFile(entry[i].path)) continue;
    (kinds[i] == folder->kind ? folder->paths : folder->left_out).push_back(entry[i].path);
  }
  const InputFile& first = entry.front();
  if (folder->paths.empty()) {
    return BadField(ItemPath(first.split == kTrain ? "data.train" : "data.eval", first.pattern),
                    "the job reads ", folder->kind == MediaKind::kImage ? "images" : "sounds",
                    ", but found only files such as ", Printable(first.path));
  }
  folder->root = CommonFolder(folder->paths);
  folder->has_subfolders = std::ranges::any_of(
      folder->paths, [&](const std::string& path) { return ParentOf(path) != folder->root; });
  inputs.push_back({folder->root, first.split, first.pattern,
                    kUsualMediaBytes * std::ssize(folder->paths), folder});
  return absl::OkStatus();
}

}  // namespace

bool MayReadMedia(const v1::DataSpec& spec) { return spec.features().empty() || HasMedia(spec); }

absl::StatusOr<std::optional<MediaKind>> MediaKindOfFile(FileSystem& files,
                                                         const std::string& path) {
  // Annotations may be as many as the images, and are not opened.
  static const LazyRE2 text = {R"((?i)\.(txt|json|xml|md)$)", RE2::Latin1};
  const std::optional<MediaKind> named = MediaKindOfName(path);
  if (named || IsTableName(path) || RE2::PartialMatch(path, *text)) return named;
  std::array<char, 12> start = {};
  const absl::StatusOr<std::unique_ptr<File>> file = files.Open(path);
  const absl::StatusOr<int64_t> count = file.ok() ? (*file)->ReadAt(0, start) : file.status();
  if (IsOutage(count.status())) return count.status();
  const auto format = MediaFormatOf({start.data(), static_cast<size_t>(count.value_or(0))});
  return format ? std::optional(format->kind) : std::nullopt;
}

absl::StatusOr<std::vector<InputFile>> GroupMediaFiles(FileSystem& files, const v1::DataSpec& spec,
                                                       std::vector<InputFile> inputs) {
  if (!MayReadMedia(spec)) return inputs;
  std::vector<InputFile> grouped;
  for (auto first = inputs.begin(); first != inputs.end();) {
    const auto end = std::find_if(first, inputs.end(), [&](const InputFile& input) {
      return input.split != first->split || input.pattern != first->pattern;
    });
    GM_RETURN_IF_ERROR(AddEntry(files, spec, {first, end}, grouped));
    first = end;
  }
  return grouped;
}

absl::Status CheckClassFolders(const std::vector<InputFile>& inputs, const ReadOptions& options) {
  if (!WantsClasses(options)) return absl::OkStatus();
  std::set<std::string> classes;
  for (const InputFile& input : inputs) {
    if (input.split != kTrain) continue;
    if (input.folder == nullptr) return absl::OkStatus();
    for (const std::string& path : input.folder->paths) classes.insert(input.folder->ClassOf(path));
  }
  classes.erase("");
  if (classes.size() == 1) {
    return BadField("data.train", "all files are in the folder ", Quoted(*classes.begin()),
                    ", so there is only one class; give each class a subfolder, or name a table ",
                    "with a column of paths and one of labels");
  }
  static const LazyRE2 split = {"(?i)(train(ing)?|val(id(ation)?)?|eval|dev|test(ing)?)"};
  const auto is_split = [](const std::string& name) { return RE2::FullMatch(name, *split); };
  if (classes.empty() || !std::ranges::all_of(classes, is_split)) return absl::OkStatus();
  return BadField("data.train", "the subfolders ", absl::StrJoin(classes, " and "),
                  " would be the classes; name one of them in data.train, and one in data.eval");
}

std::vector<std::string> WarningsOfFolders(const std::vector<InputFile>& inputs) {
  std::vector<std::string> warnings;
  for (const InputFile& input : inputs) {
    if (input.folder == nullptr || input.folder->left_out.empty()) continue;
    warnings.push_back(
        absl::StrCat("left out ", Counted(std::ssize(input.folder->left_out), "file"), " with no ",
                     input.folder->kind == MediaKind::kImage ? "image" : "sound", ", such as ",
                     Printable(input.folder->left_out.front())));
  }
  return warnings;
}

}  // namespace gradmesh::data

#include "worker/data/inputs.h"

#include <set>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/job/data_folders.h"
#include "common/job/reflection.h"
#include "worker/data/formats/decimal_mark.h"
#include "worker/data/media_inputs.h"

namespace gradmesh::data {

absl::StatusOr<std::vector<InputFile>> ListInputs(FileSystem& files, const v1::DataSpec& spec) {
  std::vector<InputFile> inputs;
  std::set<int> training_globs;
  std::set<std::string> held_out;
  for (const Split split : {kTrain, kEval}) {
    const auto& patterns = split == kTrain ? spec.train() : spec.eval();
    for (int i = 0; i < patterns.size(); ++i) {
      const std::string field = ItemPath(split == kTrain ? "data.train" : "data.eval", i);
      const std::string& pattern = patterns[i];
      bool is_glob = false;
      std::vector<std::string> paths = {pattern};
      if (pattern.find_first_of("*?[") != std::string::npos) {
        GM_ASSIGN_OR_RETURN(const bool exists, AsBadInput(files.Exists(pattern)));
        is_glob = !exists;
      }
      if (is_glob) {
        GM_ASSIGN_OR_RETURN(paths, AsBadInput(files.Glob(pattern)));
      }
      if (paths.empty()) return BadField(field, "no file matches ", pattern);
      for (const std::string& path : paths) {
        const absl::StatusOr<std::vector<DataFile>> found =
            DataFilesAt(files, path, MayReadMedia(spec));
        GM_RETURN_IF_ERROR(AtField(field, found.status()));
        if (found->empty()) {
          return BadField(field, "the folder ", path,
                          R"( has no files; names that begin with "." or "_" do not count)");
        }
        for (const DataFile& file : *found) {
          inputs.push_back({file.path, split, i, file.bytes});
          if (split == kEval) {
            held_out.insert(file.path);
          } else if (file.path != pattern && !spec.globs_include_eval()) {
            training_globs.insert(i);
          }
        }
      }
    }
  }
  // A folder, or a glob such as *.csv, is not meant to include the files for evaluation, unless
  // those are all.
  const auto is_held_out = [&](const InputFile& input) {
    return input.split == kTrain && training_globs.contains(input.pattern) &&
           held_out.contains(input.path);
  };
  if (std::ranges::count_if(inputs, is_held_out) <
      std::ranges::count(inputs, kTrain, &InputFile::split)) {
    std::erase_if(inputs, is_held_out);
  }
  return GroupMediaFiles(files, spec, std::move(inputs));
}

OpenedSource OpenInput(FileSystem& files, const InputFile& input, const ReadOptions& options) {
  if (input.folder != nullptr) return OpenMediaFolder(input.folder, options);
  return OpenRows(files, input.path, options);
}

std::string ShownMarks(FileSystem& files, const std::vector<InputFile>& inputs,
                       const ReadOptions& options) {
  const bool reads_numbers = options.wants_all || !options.numeric.empty();
  if (inputs.size() < 2 || !reads_numbers || StatesDecimalMark(options.spec)) return "";
  std::set<std::string> marks;
  for (const InputFile& input : inputs) {
    // Errors are ignored here, and reported when the file is read in its turn.
    if (const OpenedSource source = OpenInput(files, input, options); source.ok()) {
      marks.insert((*source)->facts().shown_mark);
    }
  }
  return absl::StrJoin(marks, "");
}

}  // namespace gradmesh::data

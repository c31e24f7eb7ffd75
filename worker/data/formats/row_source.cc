#include "worker/data/formats/row_source.h"

#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "re2/re2.h"
#include "worker/data/formats/formats.h"

namespace gradmesh::data {
namespace {

// Returns the name of a binary format, or an empty string for text.
absl::StatusOr<std::string> BinaryFormatOf(const File& file, const std::string& path) {
  std::string start(5, '\0');
  GM_RETURN_IF_ERROR(file.ReadAt(0, start).status());
  if (start.starts_with("\xff\xff\xff\xff")) return "staged";
  if (start.starts_with("PK\x03\x04")) return "npz";
  // The header of a text file may start with "PAR1" too.
  const bool is_parquet =
      start.starts_with("PAR1") && !absl::ascii_isprint(start[4]) && !absl::ascii_isspace(start[4]);
  return is_parquet || ExtensionOf(path) == ".parquet" ? "parquet" : "";
}

absl::StatusOr<std::string> TextFormatOf(TextStream& text) {
  const std::string extension = ExtensionOf(text.path());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") return "jsonl";
  if (extension == ".libsvm" || extension == ".svm") return "libsvm";
  GM_ASSIGN_OR_RETURN(const std::string_view head, text.Peek(RowSource::kBlockBytes));
  static const LazyRE2 object = {R"(^\s*\{\s*")"};
  if (RE2::PartialMatch(head, *object)) return "jsonl";
  static const LazyRE2 vector = {
      R"(^(\s*(#.*|[-+.\d]+)\n)*\s*([-+.,\w]+[ \t]+)?((qid|\d+):[-+.\deE]+[ \t]*)+(#.*)?\n)"};
  const bool is_table = extension == ".csv" || extension == ".tsv";
  return !is_table && RE2::PartialMatch(head, *vector) ? "libsvm" : "csv";
}

OpenedSource OpenAsStated(FileSystem& files, const std::string& path, const ReadOptions& options) {
  GM_ASSIGN_OR_RETURN(auto file, AsBadInput(files.Open(path)));
  GM_ASSIGN_OR_RETURN(std::string format, BinaryFormatOf(*file, path));
  // A stated format is that of the user's files, beside which a job may have staged rows.
  if (format == "staged") return OpenStagedRows(std::move(file), path, options);
  if (options.spec.has_format()) format = options.spec.format();
  if (format == "parquet") return OpenParquet(std::move(file), path, options);
  if (format == "npz") return OpenNpz(*file, path, options);

  const bool prefers_utf8 = options.inherited && options.inherited->has_encoding();
  GM_ASSIGN_OR_RETURN(TextStream text, TextStream::Open(std::move(file), path,
                                                        options.spec.encoding(), prefers_utf8));
  GM_RETURN_IF_ERROR(text.SkipLines(options.spec.skip_lines()));
  if (format.empty()) {
    GM_ASSIGN_OR_RETURN(format, TextFormatOf(text));
  }
  if (format == "jsonl") return OpenJsonLines(std::move(text), options);
  if (format == "libsvm") return OpenLibSvm(std::move(text), options);
  return OpenCsv(std::move(text), options);
}

// Fills in what the options leave open from the training job. Only what was filled in remains in
// `inherited`.
ReadOptions Inheriting(ReadOptions options, const v1::DataSpec& training, bool layout_too) {
  const v1::DataSpec stated = options.spec;
  v1::DataSpec& taken = options.inherited.emplace();
  if (training.has_encoding() && !stated.has_encoding()) taken.set_encoding(training.encoding());
  if (!stated.has_decimal() && !stated.has_thousands()) {
    if (training.has_decimal()) taken.set_decimal(training.decimal());
    if (training.has_thousands()) taken.set_thousands(training.thousands());
  }
  if (layout_too) {
    if (training.has_delimiter()) taken.set_delimiter(training.delimiter());
    if (training.has_quoted()) taken.set_quoted(training.quoted());
    if (stated.columns().empty()) *taken.mutable_columns() = training.columns();
  }
  options.spec = taken;
  options.spec.MergeFrom(stated);
  return options;
}

}  // namespace

std::string ExtensionOf(const std::string& path) {
  const std::string name = absl::AsciiStrToLower(path);
  return std::filesystem::path(absl::StripSuffix(absl::StripSuffix(name, ".gz"), ".zst"))
      .extension();
}

OpenedSource OpenRows(FileSystem& files, const std::string& path, const ReadOptions& options) {
  if (!options.inherited) return OpenAsStated(files, path, options);
  const v1::DataSpec& training = *options.inherited;
  OpenedSource source =
      OpenAsStated(files, path, Inheriting(options, training, /*layout_too=*/true));
  if (source.ok()) return source;
  OpenedSource second =
      OpenAsStated(files, path, Inheriting(options, training, /*layout_too=*/false));
  if (second.ok() || second.status() == source.status()) return second;
  return BadInput(second.status().message(),
                  ". Nor is it written like the training files: ", source.status().message());
}

}  // namespace gradmesh::data

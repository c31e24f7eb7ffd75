#include "worker/data/formats/row_source.h"

#include <filesystem>

#include "absl/strings/ascii.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "re2/re2.h"

namespace gradmesh::data {
namespace {

absl::StatusOr<std::string> DetectFormat(FileSystem& files, const std::string& path) {
  const std::string extension =
      absl::AsciiStrToLower(std::filesystem::path(WithoutCompression(path)).extension().string());
  if (extension == ".csv") return "csv";
  if (extension == ".tsv") return "tsv";
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json") return "jsonl";
  if (extension == ".libsvm" || extension == ".svm") return "libsvm";

  GM_ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(files, path));
  GM_ASSIGN_OR_RETURN(const std::optional<std::string_view> first, lines.NextFilled());
  static const LazyRE2 libsvm = {R"(\s*[-+.\w]+(\s+(qid|\d+):[-+.\deE]+)+\s*(#.*)?)"};
  if (absl::StripLeadingAsciiWhitespace(first.value_or("")).starts_with('{')) return "jsonl";
  return RE2::FullMatch(first.value_or(""), *libsvm) ? "libsvm" : "csv";
}

}  // namespace

absl::StatusOr<std::unique_ptr<RowSource>> OpenRows(FileSystem& files, const std::string& path,
                                                    ReadOptions options) {
  if (options.format.empty()) {
    GM_ASSIGN_OR_RETURN(options.format, DetectFormat(files, path));
  }
  GM_ASSIGN_OR_RETURN(LineReader lines, LineReader::Open(files, path));
  if (options.format == "jsonl") return OpenJsonLines(std::move(lines), options);
  if (options.format == "libsvm") return OpenLibSvm(std::move(lines), options);
  if (options.format == "tsv" && options.delimiter.empty()) options.delimiter = "\t";
  return OpenCsv(std::move(lines), options);
}

absl::Status MissingColumn(std::string_view place, std::string_view wanted,
                           const std::vector<std::string>& present) {
  return BadInput(place, ": there is no column ", Quoted(wanted), "; ", Suggest(wanted, present));
}

}  // namespace gradmesh::data

#include "tests/fuzz/targets.h"

#include <algorithm>
#include <array>
#include <initializer_list>

#include "absl/crc/crc32c.h"
#include "absl/log/absl_check.h"
#include "absl/log/globals.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/reader.h"
#include "common/checkpoint/trained_model.h"
#include "common/job/job_file.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "common/program/analysis.h"
#include "common/program/apply.h"
#include "common/program/build.h"
#include "common/program/verify.h"
#include "common/storage/weight_files.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/util/message_differencer.h"
#include "tests/doubles/crashing_file_system.h"
#include "worker/data/formats/decoder.h"
#include "worker/data/formats/npy.h"
#include "worker/data/formats/row_source.h"

#define GM_PROMISE(condition) \
  if (!(condition)) return absl::InternalError("this does not hold: " #condition)

namespace gradmesh::fuzz {
namespace {

using Seeds = std::vector<std::string>;
using Codes = std::initializer_list<absl::StatusCode>;

Verdict Refused(const absl::Status& error,
                Codes documented = {absl::StatusCode::kInvalidArgument}) {
  if (std::ranges::count(documented, error.code()) > 0 && !error.message().empty()) return false;
  return absl::InternalError("this error is not documented: " + error.ToString());
}

// Files in the folder "/in".
class Disk {
 public:
  Disk() { ABSL_CHECK_OK(files_.MakeDirectories("/in")); }

  FileSystem& With(std::string_view name, std::string_view contents) {
    ABSL_CHECK_OK(WriteFile(files_, JoinPath("/in", name), contents));
    return files_;
  }

 private:
  doubles::CrashingFileSystem files_;
};

// Some targets take their options from the first byte.
size_t TakeByte(std::string_view& bytes) {
  if (bytes.empty()) return 0;
  const auto first = static_cast<uint8_t>(bytes[0]);
  bytes.remove_prefix(1);
  return first;
}

std::string WithByte(int first, std::string_view rest) {
  return static_cast<char>(first) + std::string(rest);
}

template <typename... Numbers>
std::string Packed(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof(numbers)) + ...);
}

// ---- Data files

enum ReadOption {
  kWantsAll = 1,
  kWantsNone = 2,
  kInherited = 4,
  kNoHeader = 8,
  kNoQuotes = 16,
  kSkipsLine = 32,
  kStatesMarks = 64,
  kStatesEncoding = 128,
};

data::ReadOptions OptionsFor(std::string_view format, size_t bits) {
  data::ReadOptions options = {.wants_all = (bits & (kWantsAll | kWantsNone)) != 0,
                               .numeric = {"label"}};
  if ((bits & kWantsNone) == 0) options.wanted = {"features", "label"};
  v1::DataSpec& spec = options.spec;
  if (!format.empty()) spec.set_format(format);
  if ((bits & kNoHeader) != 0) {
    for (const char* name : {"label", "features", "rest"}) spec.add_columns(name);
  }
  if ((bits & kNoQuotes) != 0) spec.set_quoted(false);
  if ((bits & kSkipsLine) != 0) spec.set_skip_lines(1);
  if ((bits & kStatesMarks) != 0) {
    spec.set_delimiter(" :");
    spec.set_thousands(".");
  }
  if ((bits & kStatesEncoding) != 0) spec.set_encoding("shift_jis");
  if ((bits & kInherited) != 0) {
    options.inherited = std::exchange(spec, {});
    if (!format.empty()) spec.set_format(format);
  }
  return options;
}

// It touches all that the cell points to, for the sanitizers to see.
absl::Status CheckCell(const data::Cell& cell, const data::NumberMarks& marks, int depth) {
  GM_PROMISE(depth <= data::kDeepestNesting);
  const bool is_object = cell.kind() == data::Cell::Kind::kObject;
  if (cell.is_list() || is_object) {
    GM_PROMISE(!is_object || cell.items().size() % 2 == 0);
    for (const data::Cell& item : cell.items()) {
      GM_RETURN_IF_ERROR(CheckCell(item, marks, depth + 1));
    }
  } else if (cell.is_text()) {
    GM_PROMISE(data::Trimmed(cell.text()) == cell.text());
    GM_PROMISE(data::NumberIn(cell, marks) || !data::NotANumber(cell, "a number").ok());
  }
  return absl::OkStatus();
}

Verdict CheckRows(std::string_view contents, const data::ReadOptions& options) {
  Disk disk;
  const data::OpenedSource opened =
      data::OpenRows(disk.With("rows", contents), "/in/rows", options);
  if (!opened.ok()) return Refused(opened.status());
  data::RowSource& source = **opened;
  const std::vector<std::string>& columns = source.facts().columns;
  GM_PROMISE(std::ranges::mismatch(options.wanted, columns).in1 == options.wanted.end());
  GM_PROMISE(options.wants_all || columns == options.wanted);
  int64_t last_line = 0;
  bool has_bad_rows = false;
  // A short compressed file may have any number of blocks.
  for (int blocks = 0; blocks < 3; ++blocks) {
    absl::StatusOr<data::RowSource::Parser> parser = source.Next();
    if (!parser.ok()) return Refused(parser.status());
    if (*parser == nullptr) break;
    data::RowBlock block(source.facts());
    if (const absl::Status parsed = (*parser)(block); !parsed.ok()) return Refused(parsed);
    GM_PROMISE(source.share_read() >= 0 && source.share_read() <= 1);
    for (const auto& [row, fault] : block.faults()) {
      GM_PROMISE(row >= 0 && row < block.rows());
      GM_PROMISE(fault.starts_with(source.facts().Place(block.line(row))) && IsUtf8(fault));
      has_bad_rows = true;
    }
    for (int64_t row = 0; row < block.rows(); ++row) {
      GM_PROMISE(block.line(row) > last_line);
      last_line = block.line(row);
      for (const data::Cell& cell : block.cells(row)) {
        GM_RETURN_IF_ERROR(CheckCell(cell, source.facts().marks, 0));
      }
    }
  }
  return last_line > 0 && !has_bad_rows;
}

Verdict CheckFormat(std::string_view format, std::string_view bytes) {
  const data::ReadOptions options = OptionsFor(format, TakeByte(bytes));
  return CheckRows(bytes, options);
}

Seeds LibSvmSeeds() {
  return {WithByte(0, "+1 1:0.5 7:-2e3\n-1 qid:3 2:1 # why\r\n\n# only this\n0\n"),
          WithByte(kWantsAll | kSkipsLine, "title\n1,2\t4294967296:.5\r3:nan 4:true")};
}

Seeds CsvSeeds() {
  return {WithByte(0, "label,features\n1,\"a \"\"b\"\",\nc\"\n-2.5e3, d \nlabel,features\n,e\n"),
          WithByte(kWantsAll, "\ufeffReport\r\n\r\nLabel;FEATURES;é\r\n1,5;\"x\";\r\n2;y;z\r\n"),
          WithByte(kWantsNone, "a\tb\t\n1\t\"2\"\n3\t4\n"),
          WithByte(0, "  label   features\n 1  \"a b\" \n"),
          WithByte(kNoHeader | kNoQuotes, "1::\"a::b\n2::c::d\n"),
          WithByte(kStatesMarks | kSkipsLine, "x\nlabel :features\n1.234,5 :a\n")};
}

Seeds JsonLinesSeeds() {
  return {
      WithByte(0, R"({"label": 1, "features": {"indices": [1, 5], "values": [0.5, NaN]}})"
                  "\n"
                  R"({"Label": true, "features": [["a\u00e9", null], [18446744073709551616]]})"),
      WithByte(kWantsNone, R"({"a": -1e-3, "b": " c "})")};
}

uint32_t Crc32(std::string_view bytes) {
  uint32_t crc = ~0u;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc % 2 == 1 ? 0xedb88320 : 0);
  }
  return ~crc;
}

// One block that is not compressed.
std::string Deflated(std::string_view bytes) {
  const auto size = static_cast<uint16_t>(bytes.size());
  return absl::StrCat("\1", Packed(size, static_cast<uint16_t>(~size)), bytes);
}

// An npz file whose features and label are both this array.
std::string Zipped(std::string_view array, bool deflates) {
  const std::string stored = deflates ? Deflated(array) : std::string(array);
  std::string entries;
  std::string directory;
  for (const std::string_view name : {"features.npy", "label.npy"}) {
    const std::string facts =
        Packed<uint16_t, uint16_t, uint16_t, uint32_t>(20, 0, deflates ? 8 : 0, 0) +
        Packed<uint32_t, uint32_t, uint32_t, uint32_t>(Crc32(array), stored.size(), array.size(),
                                                       name.size());
    absl::StrAppend(&directory, "PK\1\2", Packed<uint16_t>(20), facts, std::string(10, '\0'),
                    Packed<uint32_t>(entries.size()), name);
    absl::StrAppend(&entries, "PK\3\4", facts, name, stored);
  }
  return absl::StrCat(entries, directory, "PK\5\6",
                      Packed<uint32_t, uint16_t, uint16_t, uint32_t, uint32_t, uint16_t>(
                          0, 2, 2, directory.size(), entries.size(), 0));
}

Seeds NpySeeds() {
  Seeds seeds;
  for (const char* header : {"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }",
                             "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3, 2), }",
                             "{'descr': '<U3', 'fortran_order': False, 'shape': (2,), }",
                             "{'descr': '|S4', 'fortran_order': False, 'shape': (3, 2), }",
                             "{'descr': '<u8', 'fortran_order': False, 'shape': (3,), }"}) {
    std::string& seed = seeds.emplace_back("\x93NUMPY");
    absl::StrAppend(&seed, Packed<uint16_t, uint16_t>(1, std::string_view(header).size()), header);
    for (uint32_t letter = 'a'; letter < 'g'; ++letter) seed += Packed(letter);
  }
  return seeds;
}

// Apart from npz, where a changed array would seldom get past its checksum.
Verdict CheckNpy(std::string_view bytes) {
  if (const auto array = data::NpyArray::Parse(bytes); array.ok()) {
    GM_PROMISE(array->rows >= 0 && array->row_elements == Product(array->row_shape));
    GM_PROMISE(array->row_bytes() > 0 && array->row_bytes() <= data::kLongestRow);
  } else {
    GM_RETURN_IF_ERROR(Refused(array.status()).status());
  }
  return CheckRows(Zipped(bytes, /*deflates=*/false), OptionsFor("npz", 0));
}

Seeds NpzSeeds() {
  return {WithByte(0, Zipped(NpySeeds()[0], /*deflates=*/true)),
          WithByte(kWantsNone, Zipped(NpySeeds()[1], /*deflates=*/false))};
}

Seeds AnyFormatSeeds() {
  constexpr std::string_view kTable = "label,features\n1,2\n";
  const auto size = static_cast<uint32_t>(kTable.size());
  const std::string gzip = absl::StrCat("\x1f\x8b\x08", std::string(7, '\0'), Deflated(kTable),
                                        Packed(Crc32(kTable), size));
  const std::string zstd =
      absl::StrCat("\x28\xb5\x2f\xfd\x20", Packed(size | (size * 8 + 1) << 8), kTable);
  std::string utf16 = "\xff\xfe";
  for (const char letter : kTable) utf16 += Packed<uint16_t>(letter);
  return {LibSvmSeeds()[0],  CsvSeeds()[1],     JsonLinesSeeds()[0], NpzSeeds()[0],
          WithByte(0, gzip), WithByte(0, zstd), WithByte(0, utf16)};
}

absl::StatusOr<std::string> Decoded(const std::string& encoding, bool prefers_utf8,
                                    std::string_view bytes, size_t cut) {
  data::Decoder decoder(encoding, prefers_utf8);
  std::string text;
  for (const std::string_view piece : {bytes.substr(0, cut), bytes.substr(cut)}) {
    if (!piece.empty()) GM_RETURN_IF_ERROR(decoder.Decode(piece, text));
  }
  GM_RETURN_IF_ERROR(decoder.Decode("", text));
  return text;
}

Verdict CheckDecoder(std::string_view bytes) {
  constexpr std::array kEncodings = {"",          "utf-8",   "utf-16le",    "windows-1251",
                                     "shift_jis", "gb18030", "iso-2022-jp", "no such"};
  const size_t bits = TakeByte(bytes);
  const std::string encoding = kEncodings[bits % 8];
  const bool prefers_utf8 = (bits & 8) != 0;
  const absl::StatusOr<std::string> whole = Decoded(encoding, prefers_utf8, bytes, 0);
  // Not inside a byte order mark.
  const size_t cut = std::min(bytes.size(), 4 + bits / 16);
  const absl::StatusOr<std::string> in_two = Decoded(encoding, prefers_utf8, bytes, cut);
  if (!in_two.ok()) GM_RETURN_IF_ERROR(Refused(in_two.status()).status());
  if (!whole.ok()) return Refused(whole.status());
  GM_PROMISE(*whole == bytes || IsUtf8(*whole));
  GM_PROMISE(encoding.empty() || prefers_utf8 || in_two == whole);
  return true;
}

Seeds DecoderSeeds() {
  return {WithByte(0, "caf\xe9 au lait"),
          WithByte(0, "café €"),
          WithByte(0, Packed<uint32_t, uint32_t>(0xfeff, 0x1f600)),
          WithByte(2, Packed<uint16_t, uint16_t, uint16_t>('a', 0xd83d, 0xde00)),
          WithByte(4, "abc\x93\xfa\x96\x7b"),
          WithByte(6, "ab\x1b$BF|K\\\x1b(B")};
}

// ---- Weights

Verdict CheckSafetensorsFile(std::string_view contents) {
  Disk disk;
  const auto file = disk.With("w", contents).Open("/in/w", FileSystem::Mode::kRead).value();
  const absl::StatusOr<safetensors::Index> index = safetensors::ReadIndex(*file);
  if (!index.ok()) return Refused(index.status());
  for (const auto& [name, entry] : *index) {
    GM_PROMISE(std::ranges::all_of(entry.shape, [](int64_t size) { return size >= 0; }));
    const int64_t size = Product(entry.shape) * safetensors::ElementBytes(entry.type);
    GM_PROMISE(entry.offset >= 8 && size <= std::ssize(contents) - entry.offset);
    if (size == 0) continue;
    std::string read(size, '\0');
    GM_RETURN_IF_ERROR(safetensors::ReadSlice(*file, entry, Box::Whole(entry.shape), read.data()));
    GM_PROMISE(read == contents.substr(entry.offset, size));
  }
  return true;
}

// As a whole file, and as a header that is given its right length.
Verdict CheckSafetensors(std::string_view bytes) {
  GM_ASSIGN_OR_RETURN(const bool as_file, CheckSafetensorsFile(bytes));
  GM_ASSIGN_OR_RETURN(const bool as_header, CheckSafetensorsFile(SafetensorsFile(bytes, 64)));
  return as_file || as_header;
}

Seeds SafetensorsSeeds() {
  const std::string header =
      R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
      R"("b":{"dtype":"F8_E4M3","shape":[],"data_offsets":[24,25]},)"
      R"("c":{"dtype":"I64","shape":[0,4294967296],"data_offsets":[25,25]}})";
  return {header, SafetensorsFile(header, 25)};
}

Verdict CheckWeightIndex(std::string_view bytes) {
  Disk disk;
  const auto found = FindWeightFiles(disk.With("w.index.json", bytes), "/in/w.index.json");
  if (!found.ok()) return Refused(found.status());
  for (const std::string& path : found->parts) {
    GM_PROMISE(NormalPath(path) == "/in/" + FileName(path));
  }
  return true;
}

Seeds WeightIndexSeeds() {
  return {R"({"metadata": {"total_size": 8}, "weight_map": {"a": "1.safetensors", "b": "2.st"}})"};
}

// ---- Jobs

constexpr std::array kJobs = {
    R"(data:
  train: ${DATA:-data}/rows.csv
  features: {user: {id: {}}, x: {sparse: {size: 9}}, y: number}
model:
  layers:
    - {name: table, inputs: [user], embedding: {input_dim: 1e1, output_dim: 2}}
    - {name: wide, inputs: [x], dense: {units: 2, kernel_regularizer: {l2: 0.1}}}
    - {inputs: [table, wide], add: {}}
    - batch_normalization
    - {name: out, dense: {units: 1, activation: sigmoid}}
losses: [{label: y, loss: binary_crossentropy, sample_weight: y, metrics: [accuracy]}]
optimizer: {adam: {}, convention: torch, groups: [{match: ".*", sgd: }]}
resources: {ranks: 4, min_ranks: 2}
layout: {mesh: {data: -1, model: 2}}
)",
    R"(data:
  train: &files [a.jsonl, "b c.jsonl"]
  eval: *files
  delimiter: \t
  features:
    words: {text: {end: yes}}
    before: {shifted: {of: words}}
model:
  layers:
    - {inputs: before, embedding: {input_dim: 10, output_dim: 2, mask_zero: true}}
    - {name: out, dense: {units: 10, activation: softmax}}
losses: {label: words, loss: sparse_categorical_crossentropy, metrics: perplexity}
optimizer: sgd
train: {batch_size: 1_000, early_stopping: {monitor: perplexity}}
labels: {team: text}
)"};

absl::StatusOr<JobFile> ParseJob(std::string_view text) {
  return JobFile::Parse(std::string(text), "/in/job.yaml", {{{"DATA", "/data"}, {"HERE", "."}}});
}

v1::JobSpec Job(size_t number) { return ResolveJob(ParseJob(kJobs[number])->spec()).value(); }

Verdict CheckJob(std::string_view bytes) {
  const absl::StatusOr<JobFile> file = ParseJob(bytes);
  if (!file.ok()) return Refused(file.status());
  const absl::StatusOr<v1::JobSpec> job = ResolveJob(file->spec());
  if (!job.ok()) return Refused(file->Locate(job.status()));
  GM_ASSIGN_OR_RETURN(const v1::JobSpec again, ResolveJob(*job));
  GM_PROMISE(google::protobuf::util::MessageDifferencer::Equals(*job, again));
  GM_PROMISE(job->resources().ranks() >= 1 && job->resources().ranks() <= kMostRanks);
  return true;
}

Seeds JobSeeds() {
  Seeds seeds = {kJobs[0], kJobs[1], ToJson(Job(1), /*on_one_line=*/true)};
  for (const std::string& path : LocalFileSystem().Glob(GRADMESH_CASES "/*/job.yaml")) {
    seeds.push_back(ReadFile(LocalFileSystem(), path, INT64_MAX).value());
  }
  return seeds;
}

// ---- Programs

// In a binary Program, a number that grows breaks the lengths around it.
constexpr int kAsJson = 2;

// What preparing the data of both jobs would give.
v1::DataSummary Data() {
  v1::DataSummary data;
  ABSL_CHECK_OK(google::protobuf::json::JsonStringToMessage(R"({"features": {
      "user": {"form": "IDS"},
      "x": {"form": "SPARSE", "shape": [9]},
      "y": {"form": "NUMBERS", "shape": [1], "offset": [0], "scale": [1]},
      "before": {"form": "IDS", "shape": [5], "lengths_key": 1},
      "words": {"form": "IDS", "shape": [5], "lengths_key": 1, "vocabulary_size": 3,
                "vocabulary_owner": "words"}}})",
                                                            &data));
  return data;
}

absl::Status CheckAnalyses(const v1::Program& program) {
  const v1::Graph& graph = program.graph();
  GM_RETURN_IF_ERROR(VerifyProgram(program));
  GM_PROMISE(std::ssize(FindTables(program)) == program.variables_size());
  for (const v1::Variable& variable : program.variables()) GM_PROMISE(BytesOf(variable) > 0);
  for (const int id : FindDifferentiated(graph)) GM_PROMISE(id >= 0 && id < graph.values_size());
  for (const v1::Node* node : {FindBatchStatistics(graph), FindRowMixing(graph)}) {
    GM_PROMISE(node == nullptr || !node->results().empty());
  }
  return absl::OkStatus();
}

Verdict CheckProgram(std::string_view bytes) {
  // Protocol Buffers would log each text that is not UTF-8.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  static const std::array jobs = {Job(0), Job(1)};
  static const v1::DataSummary data = Data();
  const size_t bits = TakeByte(bytes);
  v1::JobSpec job = jobs[bits % jobs.size()];
  job.mutable_model()->clear_layers();
  job.mutable_model()->set_program("/in/program.gmp");
  v1::Prepared prepared;
  *prepared.mutable_data() = data;
  v1::Program* const program = prepared.mutable_program();
  const bool is_parsed = (bits & kAsJson) != 0
                             ? google::protobuf::json::JsonStringToMessage(bytes, program).ok()
                             : program->ParseFromString(bytes);
  if (!is_parsed) return false;
  const absl::Status verified = VerifyProgram(prepared.program());
  if (!verified.ok()) return Refused(verified);
  GM_RETURN_IF_ERROR(CheckAnalyses(prepared.program()));

  const absl::StatusOr<BuiltProgram> built = BuildProgram(job, prepared);
  GM_RETURN_IF_ERROR(built.ok() ? CheckAnalyses(built->program) : Refused(built.status()).status());
  for (const auto& [task, generates] :
       {std::pair{"predict", false}, {"predict", true}, {"evaluate", false}, {"evaluate", true}}) {
    job.mutable_apply()->set_task(task);
    job.mutable_apply()->set_generate(generates);
    const absl::StatusOr<v1::Program> applied = ProgramToApply(job, prepared.program());
    GM_RETURN_IF_ERROR(applied.ok() ? CheckAnalyses(*applied) : Refused(applied.status()).status());
    if (!applied.ok()) continue;
    for (const std::string& name : FeaturesToApply(job, applied->graph())) {
      GM_PROMISE(job.data().features().contains(name));
    }
  }
  return built.ok();
}

Seeds ProgramSeeds() {
  v1::Prepared prepared;
  *prepared.mutable_data() = Data();
  Seeds seeds;
  for (int number = 0; number < std::ssize(kJobs); ++number) {
    v1::Program program = BuildProgram(Job(number), prepared).value().program;
    // An exported Program names its sizes, and computes with them.
    for (v1::Value& value : *program.mutable_graph()->mutable_values()) {
      for (v1::Dimension& dimension : *value.mutable_shape()) {
        if (dimension.symbol().starts_with("len(")) dimension.set_symbol("T");
      }
    }
    program.mutable_graph()->add_values()->add_shape()->set_symbol("max(B*(7-2)/3, -B%4+1)");
    seeds.push_back(WithByte(number, program.SerializeAsString()));
    std::string json;
    ABSL_CHECK_OK(google::protobuf::json::MessageToJsonString(program, &json));
    seeds.push_back(WithByte(number | kAsJson, json));
  }
  return seeds;
}

// ---- Manifests

// A checkpoint with one tensor in two pieces, all but its manifest.
v1::CheckpointManifest WriteCheckpoint(FileSystem& files) {
  const std::string bytes(24, 'w');
  v1::CheckpointManifest manifest;
  manifest.set_version(1);
  *manifest.add_files() =
      checkpoint::WriteShard(files, "/in", 0,
                             {{"weights/w", "F32", {4, 3}, {{0, 0}, {2, 3}}},
                              {"weights/w", "F32", {4, 3}, {{2, 0}, {2, 3}}}},
                             [&](size_t, Range) { return std::string_view(bytes); })
          .value();
  *manifest.add_files() = checkpoint::WritePlainFile(files, "/in", "plain", "text").value();
  return manifest;
}

Verdict CheckCheckpoint(std::string_view bytes) {
  constexpr auto kDamaged = absl::StatusCode::kDataLoss;
  Disk disk;
  FileSystem& files = disk.With("manifest.json", CheckpointManifestFile(bytes));
  WriteCheckpoint(files);
  const auto manifest = checkpoint::ReadManifest(files, "/in");
  if (!manifest.ok()) {
    return Refused(manifest.status(), {kDamaged, absl::StatusCode::kInvalidArgument});
  }
  GM_PROMISE(checkpoint::Summarize("/in", *manifest).bytes() >= 0);
  for (const v1::CheckpointFile& file : manifest->files()) {
    GM_PROMISE(file.name() == FileName(file.name()));
  }
  GM_ASSIGN_OR_RETURN(checkpoint::Reader reader, checkpoint::Reader::Open(files, "/in"));
  for (const Box& box : {Box{{1, 1}, {2, 2}}, Box{{0, 0}, {4, 3}}}) {
    std::vector<char> read(box.elements() * 4);
    const absl::Status status = reader.Read("weights/w", "F32", box, read.data());
    if (!status.ok()) return Refused(status, {kDamaged});
  }
  const absl::StatusOr<std::string> plain = reader.ReadPlainFile("plain");
  if (!plain.ok()) return Refused(plain.status(), {kDamaged});
  GM_PROMISE(*plain == "text");
  return true;
}

Seeds CheckpointSeeds() {
  doubles::CrashingFileSystem files;
  v1::CheckpointManifest manifest = WriteCheckpoint(files);
  Seeds seeds = {ToJson(manifest, /*on_one_line=*/true)};
  *manifest.mutable_job() = Job(0);
  *manifest.mutable_data() = Data();
  manifest.mutable_state()->mutable_position()->set_step(7);
  seeds.push_back(ToJson(manifest, /*on_one_line=*/true));
  return seeds;
}

// The first line is vocabularies.json, and the rest model.json.
Verdict CheckModel(std::string_view bytes) {
  const size_t cut = std::min(bytes.find('\n'), bytes.size());
  Disk disk;
  disk.With("vocabularies.json", bytes.substr(0, cut));
  const auto encoding = checkpoint::ReadEncoding(disk.With("model.json", bytes.substr(cut)), "/in");
  if (!encoding.ok()) return Refused(encoding.status());
  for (const auto& [name, summary] : encoding->manifest.data().features()) {
    GM_PROMISE(Product(summary.shape()) > 0 && summary.offset_size() == summary.scale_size());
    if (summary.vocabulary_owner().empty()) continue;
    const auto words = encoding->vocabularies.find(summary.vocabulary_owner());
    GM_PROMISE(words != encoding->vocabularies.end());
    GM_PROMISE(std::ssize(words->second) == summary.vocabulary_size());
  }
  const auto job = ResolveJob(checkpoint::JobToApply(encoding->manifest, "/in"));
  if (!job.ok()) GM_RETURN_IF_ERROR(Refused(job.status()).status());
  return true;
}

Seeds ModelSeeds() {
  const std::string words = R"({"other": ["a"], "words": ["", "\u00e9", "b"]})"
                            "\n";
  v1::ModelManifest manifest;
  manifest.set_version(1);
  *manifest.mutable_job() = Job(1);
  *manifest.mutable_data() = Data();
  return {words + ToJson(manifest, /*on_one_line=*/true),
          words + R"({"version": 1, "data": {"features": {)"
                  R"("a": {"vocabulary_owner": "words", "vocabulary_size": 3, "shape": [2, 2]},)"
                  R"("b": {"vocabulary_owner": "words", "vocabulary_size": 3}}}})"};
}

constexpr Target kTargets[] = {
    {"libsvm", [](std::string_view bytes) { return CheckFormat("libsvm", bytes); }, LibSvmSeeds},
    {"csv", [](std::string_view bytes) { return CheckFormat("csv", bytes); }, CsvSeeds},
    {"jsonl", [](std::string_view bytes) { return CheckFormat("jsonl", bytes); }, JsonLinesSeeds},
    {"npz", [](std::string_view bytes) { return CheckFormat("npz", bytes); }, NpzSeeds},
    {"any_format", [](std::string_view bytes) { return CheckFormat("", bytes); }, AnyFormatSeeds},
    {"npy", CheckNpy, NpySeeds},
    {"decoder", CheckDecoder, DecoderSeeds},
    {"safetensors", CheckSafetensors, SafetensorsSeeds},
    {"weight_index", CheckWeightIndex, WeightIndexSeeds},
    {"job", CheckJob, JobSeeds},
    {"program", CheckProgram, ProgramSeeds},
    {"checkpoint", CheckCheckpoint, CheckpointSeeds},
    {"model", CheckModel, ModelSeeds},
};

}  // namespace

std::span<const Target> Targets() { return kTargets; }

const Target* FindTarget(std::string_view name) {
  const Target* found = std::ranges::find(kTargets, name, &Target::name);
  return found == std::end(kTargets) ? nullptr : found;
}

std::string SafetensorsFile(std::string_view header, int64_t data_bytes) {
  std::string file = absl::StrCat(Packed<uint64_t>(header.size()), header);
  for (int64_t i = 0; i < data_bytes; ++i) file += static_cast<char>(i);
  return file;
}

std::string CheckpointManifestFile(std::string_view json) {
  return absl::StrFormat("{\"crc32c\": \"%08x\", \"manifest\":\n%s}\n",
                         static_cast<uint32_t>(absl::ComputeCrc32c(json)), json);
}

}  // namespace gradmesh::fuzz

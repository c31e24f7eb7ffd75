// Fuzz targets for the readers of weights, checkpoints and models.

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/reader.h"
#include "common/checkpoint/trained_model.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "common/storage/weight_files.h"
#include "tests/fuzz/checks.h"

namespace gradmesh::fuzz {
namespace {

Verdict CheckSafetensorsFile(std::string_view contents) {
  Disk disk;
  const auto file = disk.With("w", contents).Open("/in/w").value();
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

// Checks the bytes as a whole file, and as a header behind a correct length prefix.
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

// Writes a checkpoint of one tensor in two pieces, and returns its manifest without writing that.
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

}  // namespace

std::string SafetensorsFile(std::string_view header, int64_t data_bytes) {
  std::string file = absl::StrCat(Packed<uint64_t>(header.size()), header);
  for (int64_t i = 0; i < data_bytes; ++i) file += static_cast<char>(i);
  return file;
}

std::string CheckpointManifestFile(std::string_view json) {
  return absl::StrFormat("{\"crc32c\": \"%08x\", \"manifest\":\n%s}\n",
                         static_cast<uint32_t>(absl::ComputeCrc32c(json)), json);
}

std::vector<Target> StoredTargets() {
  return {
      {"safetensors", CheckSafetensors, SafetensorsSeeds},
      {"weight_index", CheckWeightIndex, WeightIndexSeeds},
      {"checkpoint", CheckCheckpoint, CheckpointSeeds},
      {"model", CheckModel, ModelSeeds},
  };
}

}  // namespace gradmesh::fuzz

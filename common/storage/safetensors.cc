#include "common/storage/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "nlohmann/json.hpp"

namespace gradmesh::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little);

using nlohmann::json;

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 100'000'000;
constexpr int64_t kMostHeaderParts = 2'000'000;
constexpr int64_t kDataAlignment = 64;

// Returns whether a character starts a JSON value, which takes many times its size once parsed.
// Control characters count too, since they expand in the parser's error message.
bool StartsPart(unsigned char letter) {
  return letter == ',' || letter == '[' || letter == '{' || letter < ' ';
}

bool IsSizeList(const json& list) {
  return list.is_array() && std::ranges::all_of(list, [](const json& item) {
           return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
         });
}

absl::StatusOr<Entry> ParseEntry(const json& fields, int64_t data_start, int64_t data_bytes) {
  if (!fields.is_object() || !fields.contains("dtype") || !fields["dtype"].is_string() ||
      !fields.contains("shape") || !IsSizeList(fields["shape"]) ||
      !fields.contains("data_offsets") || !IsSizeList(fields["data_offsets"]) ||
      fields["data_offsets"].size() != 2) {
    return BadInput("its entry needs a dtype, a shape and two data_offsets");
  }
  Entry entry = {.type = fields["dtype"], .shape = fields["shape"].get<std::vector<int64_t>>()};
  int64_t bytes = ElementBytes(entry.type);
  if (bytes == 0) return BadInput("its type ", Quoted(entry.type), " is not supported");
  const int64_t begin = fields["data_offsets"][0];
  const int64_t end = fields["data_offsets"][1];
  if (end > data_bytes) {
    return BadInput("it ends at byte ", end, " of ", data_bytes, "; the file is cut short");
  }
  bool overflow = false;
  for (const int64_t size : entry.shape) overflow |= __builtin_mul_overflow(bytes, size, &bytes);
  if (overflow || bytes != end - begin) {
    return BadInput("its ", end - begin, " bytes do not fit the shape ", FormatShape(entry.shape));
  }
  entry.offset = data_start + begin;
  return entry;
}

std::string HeaderWith(absl::crc32c_t checksum, Index index, Metadata metadata) {
  metadata[kChecksumKey] = absl::StrFormat("%08x", static_cast<uint32_t>(checksum));
  return LayOut(index, metadata);
}

}  // namespace

int64_t BytesOf(const Entry& entry) { return ElementBytes(entry.type) * Product(entry.shape); }

int64_t ElementBytes(std::string_view type) {
  if (type == "F64" || type == "I64" || type == "U64" || type == "C64") return 8;
  if (type == "F32" || type == "I32" || type == "U32") return 4;
  if (type == "F16" || type == "BF16" || type == "I16" || type == "U16") return 2;
  if (type == "I8" || type == "U8" || type == "BOOL" || type.starts_with("F8_")) return 1;
  return 0;
}

bool IsLoadableFloat(std::string_view type) {
  return type == "F64" || type == "F32" || type == "F16" || type == "BF16";
}

bool IsLoadableInteger(std::string_view type) {
  return type == "I64" || type == "I32" || type == "I16" || type == "I8" || type == "U8" ||
         type == "BOOL";
}

absl::StatusOr<Index> ReadIndex(const File& file, Metadata* metadata) {
  GM_ASSIGN_OR_RETURN(const int64_t file_bytes, file.Size());
  uint64_t length = 0;
  GM_RETURN_IF_ERROR(file.ReadAt(0, {reinterpret_cast<char*>(&length), kLengthBytes}).status());
  if (length > kLargestHeader || kLengthBytes + static_cast<int64_t>(length) > file_bytes) {
    return BadInput("this is not a safetensors file, or it is cut short: its header claims ",
                    length, " bytes of ", file_bytes);
  }
  std::string text(length, '\0');
  GM_RETURN_IF_ERROR(file.ReadAt(kLengthBytes, text).status());
  if (const int64_t parts = std::ranges::count_if(text, StartsPart); parts > kMostHeaderParts) {
    return BadInput("its header has ", FormatCount(parts), " values and lines, and the limit is ",
                    FormatCount(kMostHeaderParts));
  }
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) {
    return BadInput("this is not a safetensors file: its header is not a JSON object");
  }

  const int64_t data_start = kLengthBytes + std::ssize(text);
  Index index;
  for (const auto& [name, fields] : header.items()) {
    if (name == "__metadata__") {
      for (const auto& [key, value] : fields.items()) {
        if (metadata != nullptr && value.is_string()) (*metadata)[key] = value;
      }
      continue;
    }
    absl::StatusOr<Entry> entry = ParseEntry(fields, data_start, file_bytes - data_start);
    GM_RETURN_IF_ERROR(Annotate(absl::StrCat("tensor ", Quoted(name)), entry.status()));
    index[name] = *std::move(entry);
  }
  return index;
}

std::string LayOut(Index& index, const Metadata& metadata) {
  json header = json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  int64_t end = 0;
  // Wider types come first, which keeps every tensor aligned.
  for (const int64_t element_bytes : {8, 4, 2, 1}) {
    for (auto& [name, entry] : index) {
      if (ElementBytes(entry.type) != element_bytes) continue;
      entry.offset = end;
      end += element_bytes * Product(entry.shape);
      header[name] = {
          {"dtype", entry.type}, {"shape", entry.shape}, {"data_offsets", {entry.offset, end}}};
    }
  }
  std::string bytes = std::string(kLengthBytes, '\0') + header.dump();
  bytes.resize(CeilDiv(std::ssize(bytes), kDataAlignment) * kDataAlignment, ' ');
  const uint64_t length = bytes.size() - kLengthBytes;
  std::memcpy(bytes.data(), &length, kLengthBytes);
  for (auto& [name, entry] : index) entry.offset += std::ssize(bytes);
  return bytes;
}

absl::Status ReadSlice(const File& file, const Entry& entry, const Box& box, char* bytes) {
  const int64_t unit = ElementBytes(entry.type);
  const Runs runs(entry.shape, box);
  const size_t length = runs.length() * unit;
  for (int64_t i = 0; i < runs.count(); ++i, bytes += length) {
    GM_ASSIGN_OR_RETURN(const int64_t count,
                        file.ReadAt(entry.offset + runs.Start(i) * unit, {bytes, length}));
    if (count != length) return absl::DataLossError("the file shrank while it was being read");
  }
  return absl::OkStatus();
}

std::vector<std::string> InFileOrder(const Index& index) {
  std::vector<std::string> names;
  for (const auto& [name, entry] : index) names.push_back(name);
  std::ranges::stable_sort(names, {}, [&](const auto& name) { return index.at(name).offset; });
  return names;
}

absl::StatusOr<FileWriter> FileWriter::Create(FileSystem& files, const std::string& path,
                                              Index index, Metadata metadata) {
  const std::string header = HeaderWith(absl::crc32c_t{0}, index, metadata);
  int64_t bytes = std::ssize(header);
  for (const auto& [name, entry] : index) bytes += BytesOf(entry);
  FileWriter self;
  GM_ASSIGN_OR_RETURN(self.writer_, files.Create(path, bytes));
  self.index_ = std::move(index);
  self.metadata_ = std::move(metadata);
  GM_RETURN_IF_ERROR(self.Append(header));
  return self;
}

absl::Status FileWriter::Append(std::string_view bytes) {
  checksum_ = absl::ExtendCrc32c(checksum_, bytes);
  return writer_->Append(bytes);
}

absl::Status FileWriter::Commit() {
  GM_RETURN_IF_ERROR(writer_->RewriteStart(HeaderWith(checksum_, index_, metadata_)));
  return writer_->Commit();
}

absl::Status VerifyChecksum(const File& file, const TensorCrcs& known) {
  Metadata metadata;
  GM_ASSIGN_OR_RETURN(const Index index, ReadIndex(file, &metadata));
  if (!metadata.contains(kChecksumKey)) return absl::OkStatus();
  uint64_t length = 0;
  GM_RETURN_IF_ERROR(file.ReadAt(0, {reinterpret_cast<char*>(&length), kLengthBytes}).status());
  std::string header(kLengthBytes + std::min(length, kLargestHeader), '\0');
  GM_RETURN_IF_ERROR(file.ReadAt(0, header).status());
  // The safetensors library begins a tensor's entry with another key.
  if (header.find(R"({"data_offsets":[)") == std::string::npos) return absl::OkStatus();

  const auto field = [](uint32_t value) {
    return absl::StrFormat(R"("%s":"%08x")", kChecksumKey, value);
  };
  const std::string stated = absl::StrFormat(R"("%s":"%s")", kChecksumKey, metadata[kChecksumKey]);
  absl::crc32c_t checksum = absl::ComputeCrc32c(absl::StrReplaceAll(header, {{stated, field(0)}}));
  absl::crc32c_t joined = checksum;
  int64_t joined_bytes = std::ssize(header);
  for (const std::string& name : InFileOrder(index)) {
    if (!known.contains(name)) continue;
    joined = absl::ConcatCrc32c(joined, known.at(name), BytesOf(index.at(name)));
    joined_bytes += BytesOf(index.at(name));
  }
  GM_ASSIGN_OR_RETURN(const int64_t file_bytes, file.Size());
  if (joined_bytes == file_bytes && field(static_cast<uint32_t>(joined)) == stated) {
    return absl::OkStatus();
  }
  size_t header_left = header.size();
  GM_RETURN_IF_ERROR(ForEachPiece(file, [&](std::string_view piece) {
    const size_t skipped = std::min(header_left, piece.size());
    header_left -= skipped;
    checksum = absl::ExtendCrc32c(checksum, piece.substr(skipped));
  }));
  if (field(static_cast<uint32_t>(checksum)) == stated) return absl::OkStatus();
  return absl::DataLossError("the file is damaged: its checksum is wrong");
}

}  // namespace gradmesh::safetensors

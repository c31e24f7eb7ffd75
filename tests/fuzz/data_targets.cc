// Fuzz targets for the readers of data files.

#include <algorithm>
#include <array>

#include "common/base/box.h"
#include "common/base/text.h"
#include "tests/fuzz/checks.h"
#include "worker/data/formats/decoder.h"
#include "worker/data/formats/npy.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::fuzz {
namespace {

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
    options.keeps_empty_rows = true;
    if (!format.empty()) spec.set_format(format);
  }
  return options;
}

// Reads all the memory that the cell points to, so that the sanitizers check it.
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

// Returns a deflate stream of one uncompressed block.
std::string Deflated(std::string_view bytes) {
  const auto size = static_cast<uint16_t>(bytes.size());
  return absl::StrCat("\1", Packed(size, static_cast<uint16_t>(~size)), bytes);
}

// Returns an npz file whose features and label are both this array.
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

// Arrays have their own target, because inside an npz file a mutation seldom passes the checksum.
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

absl::StatusOr<std::string> Decoded(const std::string& encoding, std::string_view bytes,
                                    size_t cut) {
  data::Decoder decoder(encoding);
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
  const absl::StatusOr<std::string> whole = Decoded(encoding, bytes, 0);
  // The cut must not fall inside a byte order mark.
  const size_t cut = std::min(bytes.size(), 4 + bits / 16);
  const absl::StatusOr<std::string> in_two = Decoded(encoding, bytes, cut);
  if (!in_two.ok()) GM_RETURN_IF_ERROR(Refused(in_two.status()).status());
  if (!whole.ok()) return Refused(whole.status());
  GM_PROMISE(IsUtf8(*whole));
  GM_PROMISE(in_two == whole);
  return true;
}

Seeds DecoderSeeds() {
  return {WithByte(3, "caf\xe9 au lait"),
          WithByte(0, "café €"),
          WithByte(0, Packed<uint32_t, uint32_t>(0xfeff, 0x1f600)),
          WithByte(2, Packed<uint16_t, uint16_t, uint16_t>('a', 0xd83d, 0xde00)),
          WithByte(4, "abc\x93\xfa\x96\x7b"),
          WithByte(6, "ab\x1b$BF|K\\\x1b(B")};
}

}  // namespace

std::vector<Target> DataTargets() {
  return {
      {"libsvm", [](std::string_view bytes) { return CheckFormat("libsvm", bytes); }, LibSvmSeeds},
      {"csv", [](std::string_view bytes) { return CheckFormat("csv", bytes); }, CsvSeeds},
      {"jsonl", [](std::string_view bytes) { return CheckFormat("jsonl", bytes); }, JsonLinesSeeds},
      {"npz", [](std::string_view bytes) { return CheckFormat("npz", bytes); }, NpzSeeds},
      {"any_format", [](std::string_view bytes) { return CheckFormat("", bytes); }, AnyFormatSeeds},
      {"npy", CheckNpy, NpySeeds},
      {"decoder", CheckDecoder, DecoderSeeds},
  };
}

}  // namespace gradmesh::fuzz

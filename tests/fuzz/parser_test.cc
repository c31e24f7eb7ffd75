// Properties of the parsers, from a fixed seed. GRADMESH_SEED picks another.

#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <random>

#include "absl/log/absl_check.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/reader.h"
#include "common/checkpoint/trained_model.h"
#include "common/job/job_file.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "common/program/verify.h"
#include "common/storage/weight_files.h"
#include "tests/doubles/crashing_file_system.h"
#include "tests/fuzz/targets.h"
#include "tests/unit/status_matchers.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::fuzz {
namespace {

using Texts = std::vector<std::string>;

constexpr auto kBadInput = absl::StatusCode::kInvalidArgument;
constexpr auto kDamaged = absl::StatusCode::kDataLoss;

std::string Repeated(std::string_view text, size_t count) {
  std::string all(text);
  while (all.size() < text.size() * count) all.append(all, 0, text.size() * count - all.size());
  return all;
}

// It is printed at the start, since a crash leaves no time for that.
uint64_t Seed() {
  const char* const given = std::getenv("GRADMESH_SEED");
  const uint64_t seed = given == nullptr ? 1 : std::stoull(given);
  std::cout << "GRADMESH_SEED=" << seed << '\n' << std::flush;
  return seed;
}

class ParserTest : public testing::Test {
 protected:
  ParserTest() { ABSL_CHECK_OK(files_.MakeDirectories("/in")); }

  int64_t Below(size_t end) { return static_cast<int64_t>(random_() % end); }
  std::string OneOf(const Texts& choices) { return choices[Below(choices.size())]; }
  double Real() {
    return std::ldexp(Below(1 << 30) - (1 << 29), static_cast<int>(Below(200)) - 100);
  }
  // Not empty, and with no space at either end.
  std::string Text() {
    std::string text = "x";
    for (int64_t left = Below(6); left > 0; --left) {
      text +=
          OneOf({"a", "7", " ", ",", ";", "\t", "|", ":", "\"", "'", "\n", "#", "\\", "é", "語"});
    }
    return text + "y";
  }

  void Write(const std::string& name, std::string_view contents) {
    const auto file = files_.Open("/in/" + name, FileSystem::Mode::kWrite).value();
    ABSL_CHECK_OK(file->Resize(0));
    ABSL_CHECK_OK(file->WriteAt(0, contents));
  }

  std::mt19937_64 random_{Seed()};
  doubles::CrashingFileSystem files_;
};

// ---- What is written is read back

class RoundTrip : public ParserTest {
 protected:
  static std::string Shown(const data::Cell& cell) {
    if (cell.kind() == data::Cell::Kind::kInteger) return absl::StrCat(cell.integer());
    if (cell.kind() == data::Cell::Kind::kReal) return FormatNumber(cell.real());
    if (cell.is_text() || cell.is_missing()) return std::string(cell.text());
    std::string items;
    for (const data::Cell& item : cell.items()) items += Shown(item) + " ";
    return "[" + items + "]";
  }

  // By line.
  using Rows = std::map<int64_t, Texts>;

  absl::StatusOr<Rows> ReadRows(std::string text, const data::ReadOptions& options) {
    if (Below(2) == 0) text.pop_back();
    Write("rows",
          OneOf({"", "\ufeff"}) + absl::StrReplaceAll(text, {{"\n", OneOf({"\n", "\r\n", "\r"})}}));
    GM_ASSIGN_OR_RETURN(const auto source, data::OpenRows(files_, "/in/rows", options));
    for (Rows rows;;) {
      GM_ASSIGN_OR_RETURN(data::RowSource::Parser parser, source->Next());
      if (parser == nullptr) return rows;
      data::RowBlock block(source->facts());
      GM_RETURN_IF_ERROR(parser(block));
      if (!block.faults().empty()) return BadInput(block.faults().begin()->second);
      for (int64_t row = 0; row < block.rows(); ++row) {
        for (const data::Cell& cell : block.cells(row)) {
          rows[block.line(row)].push_back(Shown(cell));
        }
      }
    }
  }

  // The last file is longer than a block.
  static constexpr int kFiles = 100;
  static bool NeedsMore(int file, const std::string& text) {
    return file == kFiles - 1 && text.size() < data::RowSource::kBlockBytes + 1000;
  }

  v1::JobSpec RandomJob() {
    v1::JobSpec job;
    job.set_name(Text());
    job.set_seed(static_cast<int64_t>(random_()));
    (*job.mutable_labels())[Text()] = OneOf({Text(), "null", "~", "1e3", ""});
    job.mutable_data()->add_train("/" + Text());
    job.mutable_data()->set_eval_fraction(1.0 / (2 + Below(1000)));
    const std::string feature = Text();
    (*job.mutable_data()->mutable_features())[feature].mutable_number();
    for (int64_t left = 1 + Below(4); left > 0; --left) {
      v1::Layer& layer = *job.mutable_model()->add_layers();
      layer.add_inputs(feature);
      layer.mutable_dense()->set_units(1 + Below(1000));
    }
    v1::LossSpec& loss = *job.add_losses();
    loss.set_label(feature);
    loss.mutable_loss()->mutable_mse();
    job.mutable_optimizer()->mutable_adam()->set_learning_rate(std::abs(Real()));
    job.mutable_optimizer()->set_convention(OneOf({"keras", "torch"}));
    job.mutable_train()->set_batch_size(1 + Below(1000));
    job.mutable_resources()->set_ranks(1 + Below(kMostRanks));
    return ResolveJob(job).value();
  }
};

TEST_F(RoundTrip, LibSvm) {
  for (int file = 0; file < kFiles; ++file) {
    std::string text;
    Rows rows;
    for (int64_t line = 1, left = 1 + Below(8); left-- > 0 || NeedsMore(file, text); ++line) {
      const std::string label = OneOf({"+1", "-1", "0", "2.5", "3,4"});
      const std::string query = OneOf({"", "12"});
      absl::StrAppend(&text, label, query.empty() ? "" : " qid:", query);
      std::string indices;
      std::string values;
      for (int64_t count = Below(6); count > 0; --count) {
        const int64_t index = Below(size_t{1} << 32);
        const std::string value = FormatNumber(Real());
        absl::StrAppend(&text, OneOf({" ", "\t", "  "}), index, ":", value);
        absl::StrAppend(&indices, index, " ");
        absl::StrAppend(&values, value, " ");
      }
      rows[line] = {label, absl::StrCat("[indices [", indices, "] values [", values, "] ]"), query};
      const std::string end = OneOf({"\n", " \n", " # 1:2\n", "\n\n", "\n# why\n"});
      text += end;
      line += std::ranges::count(end, '\n') - 1;
    }
    data::ReadOptions options = {.wanted = {"label", "features", "qid"}};
    options.spec.set_format("libsvm");
    const absl::StatusOr<Rows> read = ReadRows(text, options);
    ASSERT_THAT(read, IsOk());
    ASSERT_EQ(*read, rows);
  }
}

TEST_F(RoundTrip, Csv) {
  for (int file = 0; file < kFiles; ++file) {
    const std::string delimiter = OneOf({",", ";", "\t", "|", "::"});
    data::ReadOptions options = {.wanted = {"id"}};
    for (int64_t left = 1 + Below(4); left > 0; --left) {
      options.wanted.push_back(absl::StrCat("c", left));
    }
    if (Below(2) == 0) options.spec.set_delimiter(delimiter);
    if (delimiter == "\t") options.spec.set_quoted(true);
    const auto line_of = [&](const Texts& cells) {
      const auto add = [&](std::string* out, const std::string& cell) {
        const bool quotes = cell.find_first_of(delimiter + "\n") != cell.npos || Below(3) == 0;
        *out += quotes ? "\"" + absl::StrReplaceAll(cell, {{"\"", "\"\""}}) + "\"" : cell;
      };
      return absl::StrJoin(cells, delimiter, add) + OneOf({"\n", "\n", "\n\n"});
    };
    std::string text = line_of(options.wanted);
    Rows rows;
    int64_t line = 1 + std::ranges::count(text, '\n');
    for (int64_t left = 1 + Below(8); left-- > 0 || NeedsMore(file, text);) {
      Texts& cells = rows[line] = {absl::StrCat(line)};
      while (cells.size() < options.wanted.size()) cells.push_back(Below(5) == 0 ? "" : Text());
      const std::string written = line_of(cells);
      text += written;
      line += std::ranges::count(written, '\n');
    }
    const absl::StatusOr<Rows> read = ReadRows(text, options);
    ASSERT_THAT(read, IsOk()) << text.substr(0, 1000);
    ASSERT_EQ(*read, rows) << text.substr(0, 1000);
  }
}

TEST_F(RoundTrip, SafetensorsIndex) {
  for (int file = 0; file < kFiles; ++file) {
    safetensors::Index index;
    int64_t bytes = 0;
    for (int64_t left = Below(8); left > 0; --left) {
      safetensors::Entry& entry = index[absl::StrCat(Text(), left)];
      entry.type = OneOf({"F64", "F32", "BF16", "I64", "BOOL", "F8_E5M2"});
      for (int64_t rank = Below(5); rank > 0; --rank) entry.shape.push_back(Below(6));
      bytes += Product(entry.shape) * safetensors::ElementBytes(entry.type);
    }
    const std::string whole = safetensors::LayOut(index) + std::string(bytes, 'w');
    Write("w", whole);
    const auto opened = files_.Open("/in/w", FileSystem::Mode::kRead).value();
    const absl::StatusOr<safetensors::Index> found = safetensors::ReadIndex(*opened);
    ASSERT_THAT(found, IsOk());
    ASSERT_EQ(found->size(), index.size());
    for (const auto& [name, entry] : index) {
      const safetensors::Entry& same = found->at(name);
      ASSERT_EQ(std::tie(same.type, same.shape, same.offset),
                std::tie(entry.type, entry.shape, entry.offset));
    }
    Write("w", whole.substr(0, Below(whole.size())));
    ASSERT_THAT(safetensors::ReadIndex(*opened), FailsWith(kBadInput, "cut short"));
  }
}

TEST_F(RoundTrip, Job) {
  for (int file = 0; file < kFiles; ++file) {
    const std::string text = ToJson(RandomJob(), /*on_one_line=*/Below(2) == 0);
    const auto read = JobFile::Parse(text, "/job.yaml", std::map<std::string, std::string>());
    ASSERT_THAT(read, IsOk()) << text;
    ASSERT_EQ(ToJson(ResolveJob(read->spec()).value(), text.find('\n') + 1 == text.size()), text);
  }
}

TEST_F(RoundTrip, CheckpointManifest) {
  for (int step = 0; step < 30; ++step) {
    v1::CheckpointManifest manifest;
    manifest.set_version(1);
    *manifest.mutable_job() = RandomJob();
    manifest.set_program_fingerprint(random_());
    manifest.mutable_state()->mutable_position()->set_step(step);
    manifest.mutable_state()->set_score(Real());
    const std::string draft = checkpoint::DirectoryOf("/in/attempt", step);
    *manifest.add_files() = checkpoint::WritePlainFile(files_, draft, Text(), Text()).value();
    ASSERT_THAT(checkpoint::Commit(files_, "/in/attempt", "/in", manifest), IsOk());
    const std::string folder = checkpoint::DirectoryOf("/in", step);
    const auto read = checkpoint::ReadManifest(files_, folder);
    ASSERT_THAT(read, IsOk());
    ASSERT_EQ(ToJson(*read), ToJson(manifest));

    std::string text = ReadFile(files_, folder + "/manifest.json", INT64_MAX).value();
    text[Below(text.size())] ^= 1 << Below(8);
    Write("manifest.json", text);
    ASSERT_FALSE(checkpoint::ReadManifest(files_, "/in").ok());
  }
}

TEST_F(RoundTrip, ModelManifestAndVocabularies) {
  for (int model = 0; model < 30; ++model) {
    v1::ModelManifest manifest;
    manifest.set_version(1);
    *manifest.mutable_job() = RandomJob();
    std::map<std::string, Texts> vocabularies;
    std::string json = R"({"unused": ["word"])";
    for (int64_t left = Below(4); left > 0; --left) {
      const std::string name = absl::StrCat("feature ", left);
      Texts& words = vocabularies[name];
      Texts written;
      for (int64_t count = Below(5); count > 0; --count) {
        written.push_back(
            "\"" +
            absl::StrReplaceAll(words.emplace_back(Text()),
                                {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}, {"\t", "\\t"}}) +
            "\"");
      }
      absl::StrAppend(&json, ",\"", name, "\":[", absl::StrJoin(written, ","), "]");
      v1::FeatureSummary& summary = (*manifest.mutable_data()->mutable_features())[name];
      summary.set_vocabulary_owner(name);
      summary.set_vocabulary_size(std::ssize(words));
      summary.add_offset(Real());
      summary.add_scale(Real());
    }
    Write("model.json", ToJson(manifest));
    Write("vocabularies.json", json + "}");
    const auto read = checkpoint::ReadEncoding(files_, "/in");
    ASSERT_THAT(read, IsOk());
    ASSERT_EQ(ToJson(read->manifest), ToJson(manifest));
    ASSERT_EQ(read->vocabularies, vocabularies);
  }
}

// ---- Damaged input

class Mutations : public ParserTest, public testing::WithParamInterface<Target> {
 protected:
  void Mutate(std::string& bytes, const std::string& other) {
    const size_t at = Below(bytes.size() + 1);
    switch (Below(5)) {
      case 0:
        bytes.replace(at, 1, 1, static_cast<char>(Below(2) == 0 ? Below(16) : Below(256)));
        break;
      case 1:
        bytes.erase(at, Below(Below(8) == 0 ? 1000 : 8));
        break;
      case 2:
        bytes.insert(at, other.substr(Below(other.size()), Below(40)));
        break;
      case 3:
        bytes.insert(at, OneOf({"\"", "\n", "\r", ",", ":", "[", "{", "]", "}", "\xff", "-"}));
        break;
      default:
        bytes.replace(std::min(bytes.find_first_of("0123456789", at), bytes.size()), 1,
                      OneOf({"0", "-1", "1,1", "2147483648", "9223372036854775807", "1e999"}));
    }
  }
};

TEST_P(Mutations, AreRefusedOrReadSoundly) {
  const Texts seeds = GetParam().seeds();
  for (const std::string& seed : seeds) {
    ASSERT_EQ(GetParam().check(seed), Verdict(true)) << absl::CHexEscape(seed);
  }
  int refused = 0;
  for (int round = 0; round < 400; ++round) {
    std::string bytes = OneOf(seeds);
    for (int64_t left = 1 + Below(2); left > 0; --left) Mutate(bytes, OneOf(seeds));
    const Verdict verdict = GetParam().check(bytes);
    ASSERT_THAT(verdict, IsOk()) << absl::CHexEscape(bytes);
    refused += *verdict ? 0 : 1;
  }
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(Of, Mutations, testing::ValuesIn(Targets().begin(), Targets().end()),
                         [](const auto& info) { return std::string(info.param.name); });

// Checks a target's last seed, with one part of it replaced.
Verdict CheckWith(std::string_view name, std::string_view part, std::string_view instead) {
  const Target& target = *FindTarget(name);
  std::string bytes = target.seeds().back();
  const size_t at = bytes.find(part);
  if (at == std::string::npos) return absl::NotFoundError(part);
  return target.check(bytes.replace(at, part.size(), instead));
}

TEST(Damage, ToTheFilesAndPiecesOfACheckpoint) {
  for (const auto& [part, instead] : std::vector<std::pair<std::string, std::string>>{
           {R"("offset":[2,0])", R"("offset":[2])"},
           {R"("offset":[2,0])", R"("offset":[9223372036854775807,0])"},
           {R"("offset":[2,0],"shape":[2,3])", R"("offset":[1,0],"shape":[3,3])"},
           {R"("bytes":4)", R"("bytes":9223372036854775807)"},
           {R"("name":"plain")", R"("name":"../plain")"},
           {R"("pieces":[])",
            R"("pieces":[{"tensor":"weights/w","offset":[0,0],"shape":[4,3]}])"}}) {
    EXPECT_EQ(CheckWith("checkpoint", part, instead), Verdict(false)) << instead;
  }
}

TEST(Damage, ToTheSizeOfASharedVocabulary) {
  EXPECT_EQ(CheckWith("model", R"("vocabulary_size": 3)", R"("vocabulary_size": 4)"),
            Verdict(false));
}

TEST(Damage, ToTheQuotesOfAHeaderOfWhichNoColumnIsWanted) {
  doubles::CrashingFileSystem files;
  ASSERT_THAT(WriteFile(files, "/rows.csv", "\"a,b\n1,2\n"), IsOk());
  EXPECT_THAT(data::OpenRows(files, "/rows.csv", {.wants_all = true}).status(),
              FailsWith(kBadInput, "rows.csv:1: a quote in the header"));
}

TEST(Damage, ToTheNameOfAShard) {
  for (const char* name : {"..", ".", "../2.st"}) {
    EXPECT_EQ(CheckWith("weight_index", "2.st", name), Verdict(false)) << name;
  }
}

// ---- Limits

class LimitDeathTest : public ParserTest {
 protected:
  // In a child that may take only so much more memory.
  static void ExpectRefusal(const std::function<absl::Status()>& read, absl::StatusCode code,
                            const std::string& text, int64_t megabytes = 300) {
    const auto run = [&] {
      int64_t pages = 0;
      std::ifstream statistics("/proc/self/statm");
      for (int field = 0; field < 6; ++field) statistics >> pages;  // The last is that of data.
      const auto bytes = static_cast<rlim_t>(pages * getpagesize() + megabytes * 1'000'000);
      const rlimit cap = {bytes, bytes};
      ABSL_CHECK_EQ(setrlimit(RLIMIT_DATA, &cap), 0);
      const absl::Status status = read();
      std::cerr << status.ToString().substr(0, 1000);
      _exit(status.code() == code && absl::StrContains(status.message(), text) ? 0 : 1);
    };
    EXPECT_EXIT(run(), testing::ExitedWithCode(0), "") << text;
  }

  // Its zeros take no room on the disk.
  static absl::Status WithHugeFile(const std::string& name, std::string_view start,
                                   absl::FunctionRef<absl::Status(const std::string&)> read) {
    FileSystem& files = LocalFileSystem();
    std::string folder = testing::TempDir() + "parsers-XXXXXX";
    ABSL_CHECK(mkdtemp(folder.data()) != nullptr);
    const auto file = files.Open(JoinPath(folder, name), FileSystem::Mode::kWrite).value();
    ABSL_CHECK_OK(file->WriteAt(0, start));
    ABSL_CHECK_OK(file->Resize(2'000'000'000));
    absl::Status status = read(folder);
    ABSL_CHECK_OK(files.RemoveAll(folder));
    return status;
  }

  // The kinds of JSON that take the most memory for their size.
  static constexpr std::array kFillings = {"[", "0,", "{},", "\n"};
  static std::string Filled(std::string_view start, std::string_view filling, size_t bytes) {
    return absl::StrCat(start, Repeated(filling, (bytes - start.size()) / filling.size()));
  }
};

TEST_F(LimitDeathTest, SafetensorsHeader) {
  const auto read = [&] {
    return safetensors::ReadIndex(**files_.Open("/in/w", FileSystem::Mode::kRead)).status();
  };
  for (const char* filling : kFillings) {
    Write("w", SafetensorsFile(Filled(R"({"a":[)", filling, 20'000'000), 0));
    ExpectRefusal(read, kBadInput, "the limit is");
  }
  Write("w", SafetensorsFile(Repeated("[", 100'000'000), 0));
  ExpectRefusal(read, kBadInput, "the limit is");
  for (const auto& [shape, text] :
       {std::pair{"[4294967296,4294967296]", "do not fit"}, {"[1e15]", "needs a dtype, a shape"}}) {
    Write("w", SafetensorsFile(absl::StrCat(R"({"a":{"dtype":"F32","data_offsets":[0,0],"shape":)",
                                            shape, "}}"),
                               0));
    ExpectRefusal(read, kBadInput, text);
  }
  const auto read_huge = [](const std::string& folder) {
    return ListSavedTensors(LocalFileSystem(), {folder + "/w"}).status();
  };
  ExpectRefusal([&] { return WithHugeFile("w", "\xff\xff\xff\x3f", read_huge); }, kBadInput,
                "its header claims");
}

TEST_F(LimitDeathTest, IndexOfWeights) {
  for (const char* filling : kFillings) {
    Write("w.json", Filled(R"({"weight_map":[)", filling, 20'000'000));
    ExpectRefusal([&] { return FindWeightFiles(files_, "/in/w.json").status(); }, kBadInput,
                  "the limit is");
  }
  const auto read_huge = [](const std::string& folder) {
    return FindWeightFiles(LocalFileSystem(), folder + "/w.json").status();
  };
  ExpectRefusal([&] { return WithHugeFile("w.json", "{", read_huge); }, kBadInput, "the limit is");
}

TEST_F(LimitDeathTest, CheckpointManifest) {
  const auto read = [&] {
    GM_ASSIGN_OR_RETURN(const auto reader, checkpoint::Reader::Open(files_, "/in"));
    return reader.ReadPlainFile("plain").status();
  };
  Write("plain", "text");
  for (const std::string& json :
       {R"({"unknown":)" + Repeated("[", 1'000'000) + Repeated("]", 1'000'000) + "}",
        R"({"job":{"optimizer":)" + Repeated(R"({"groups":[)", 100'000) + Repeated("]}", 100'000) +
            "}}",
        std::string(R"({"files":[{"name":"plain","bytes":1e15,"crc32c":[0]}]})")}) {
    Write("manifest.json", CheckpointManifestFile(json));
    ExpectRefusal(read, kDamaged, "/in/");
  }
  const auto read_huge = [](const std::string& folder) {
    return checkpoint::ReadManifest(LocalFileSystem(), folder).status();
  };
  ExpectRefusal([&] { return WithHugeFile("manifest.json", "{", read_huge); }, kDamaged,
                "the limit is");
}

TEST_F(LimitDeathTest, ModelManifest) {
  const auto read = [&] { return checkpoint::ReadModelManifest(files_, "/in").status(); };
  for (const auto& [json, text] :
       {std::pair{Filled(R"({"version":1,"unknown":)", "[", 10'000'000), "damaged"},
        {Filled(R"({"job":{"optimizer":)", R"({"groups":[)", 1'000'000), "damaged"},
        {Filled(R"({"job":{"model":{"layers":[)", "{},", 20'000'000), "the limit is"}}) {
    Write("model.json", json);
    ExpectRefusal(read, kBadInput, text);
  }
  const auto read_huge = [](const std::string& folder) {
    return checkpoint::ReadModelManifest(LocalFileSystem(), folder).status();
  };
  ExpectRefusal([&] { return WithHugeFile("model.json", "{", read_huge); }, kBadInput,
                "the limit is");
}

TEST_F(LimitDeathTest, Vocabularies) {
  const auto expect_refusal = [&](std::string_view size, const std::string& json) {
    Write("model.json", absl::StrCat(R"({"version":1,"data":{"features":{"a":{)",
                                     R"("vocabulary_owner":"a","vocabulary_size":)", size, "}}}}"));
    Write("vocabularies.json", json);
    ExpectRefusal([&] { return checkpoint::ReadEncoding(files_, "/in").status(); }, kBadInput,
                  "does not have the", /*megabytes=*/100);
  };
  for (const char* filling : {"[", "0,", "\"\","}) {
    expect_refusal("2", Filled(R"({"a":[)", filling, 20'000'000));
  }
  expect_refusal("2", Filled(R"({"other":)", "[", 20'000'000));
  expect_refusal("1e15", R"({"a":["word"]})");
}

TEST_F(LimitDeathTest, Program) {
  const auto expect_refusal = [](const v1::Program& program, const std::string& text) {
    const auto read = [bytes = program.SerializeAsString()] {
      v1::Program parsed;
      return parsed.ParseFromString(bytes) ? VerifyProgram(parsed) : BadInput("not a Program");
    };
    ExpectRefusal(read, kBadInput, text);
  };
  v1::Program empty;
  empty.set_version(1);

  v1::Program deep = empty;
  v1::Argument* argument = deep.mutable_graph()->add_nodes()->add_arguments();
  for (int level = 0; level < 1000; ++level) argument = argument->mutable_list()->add_items();
  expect_refusal(deep, "not a Program");

  v1::Program lengthy = empty;
  for (int node = 0; node <= 100'000; ++node) lengthy.mutable_graph()->add_nodes();
  expect_refusal(lengthy, "the limit is 100,000");

  v1::Program wide = empty;
  for (int value = 0; value <= 1'000'000; ++value) wide.mutable_graph()->add_values();
  expect_refusal(wide, "the limit is 1,000,000");

  v1::Program large = empty;
  v1::Variable& variable = *large.add_variables();
  variable.set_type(v1::FLOAT32);
  variable.set_contents("1234");
  variable.add_shape(int64_t{1} << 40);
  expect_refusal(large, "a constant");
  variable.add_shape(int64_t{1} << 40);
  expect_refusal(large, "1e15 elements");
}

TEST_F(LimitDeathTest, JobFile) {
  for (const auto& [yaml, text] :
       {std::pair{Repeated("#", 1'000'001), "at most 1.0 MB"},
        {Repeated("[", 1'000'000), "not valid YAML"},
        {Repeated("- ", 10'000), "not valid YAML"},
        {"shared_with: [" + Repeated("a,", 200'001) + "]", "too large"},
        {"optimizer: &self {groups: [*self]}", "too large"},
        {"shared_with: [&long " + Repeated("a", 500'000) + Repeated(",*long", 50'000) + "]",
         "too large"}}) {
    ExpectRefusal([&] { return JobFile::Parse(yaml, "/job.yaml").status(); }, kBadInput, text,
                  /*megabytes=*/500);
  }
}

}  // namespace
}  // namespace gradmesh::fuzz

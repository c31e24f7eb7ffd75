// Input beyond a limit is refused before it has taken much memory.

#include <sys/resource.h>
#include <unistd.h>
#include <array>
#include <fstream>

#include "absl/strings/match.h"
#include "common/base/status.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/reader.h"
#include "common/checkpoint/trained_model.h"
#include "common/compiler/ir/verify.h"
#include "common/job/job_file.h"
#include "common/storage/weight_files.h"
#include "tests/fuzz/parser_test.h"
#include "tests/fuzz/targets.h"

namespace gradmesh::fuzz {
namespace {

std::string Repeated(std::string_view text, size_t count) {
  std::string all(text);
  while (all.size() < text.size() * count) all.append(all, 0, text.size() * count - all.size());
  return all;
}

class LimitDeathTest : public ParserTest {
 protected:
  // Runs `read` in a child process that may allocate only `megabytes` more, and expects an error.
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

  // Calls `read` on a folder with a sparse file of 2 GB, which takes no room on the disk.
  static absl::Status WithHugeFile(const std::string& name, std::string_view start,
                                   absl::FunctionRef<absl::Status(const std::string&)> read) {
    FileSystem& files = LocalFileSystem();
    std::string folder = testing::TempDir() + "parsers-XXXXXX";
    ABSL_CHECK(mkdtemp(folder.data()) != nullptr);
    const auto file = files.Edit(JoinPath(folder, name)).value();
    ABSL_CHECK_OK(file->WriteAt(0, start));
    ABSL_CHECK_OK(file->Resize(2'000'000'000));
    absl::Status status = read(folder);
    ABSL_CHECK_OK(files.RemoveAll(folder));
    return status;
  }

  // These kinds of JSON take the most memory for their size.
  static constexpr std::array kFillings = {"[", "0,", "{},", "\n"};
  static std::string Filled(std::string_view start, std::string_view filling, size_t bytes) {
    return absl::StrCat(start, Repeated(filling, (bytes - start.size()) / filling.size()));
  }
};

TEST_F(LimitDeathTest, SafetensorsHeader) {
  const auto read = [&] { return safetensors::ReadIndex(**files_.Open("/in/w")).status(); };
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

// Damaged input is refused, or read soundly.

#include "absl/strings/escaping.h"
#include "tests/fuzz/parser_test.h"
#include "tests/fuzz/targets.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::fuzz {
namespace {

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

}  // namespace
}  // namespace gradmesh::fuzz

#ifndef GRADMESH_TESTS_FUZZ_PARSER_TEST_H_
#define GRADMESH_TESTS_FUZZ_PARSER_TEST_H_

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "absl/log/absl_check.h"
#include "tests/doubles/crashing_file_system.h"
#include "tests/unit/status_matchers.h"

// The fixture of the parsers' property tests. They use a fixed seed, unless GRADMESH_SEED is set.
namespace gradmesh::fuzz {

using Texts = std::vector<std::string>;

inline constexpr auto kBadInput = absl::StatusCode::kInvalidArgument;
inline constexpr auto kDamaged = absl::StatusCode::kDataLoss;

// Returns the seed, and prints it at once, so that it is known even if the test crashes.
inline uint64_t Seed() {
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
  // Returns a random text that is not empty and has no space at either end.
  std::string Text() {
    std::string text = "x";
    for (int64_t left = Below(6); left > 0; --left) {
      text +=
          OneOf({"a", "7", " ", ",", ";", "\t", "|", ":", "\"", "'", "\n", "#", "\\", "é", "語"});
    }
    return text + "y";
  }

  void Write(const std::string& name, std::string_view contents) {
    const auto file = files_.Edit("/in/" + name).value();
    ABSL_CHECK_OK(file->Resize(0));
    ABSL_CHECK_OK(file->WriteAt(0, contents));
  }

  std::mt19937_64 random_{Seed()};
  doubles::CrashingFileSystem files_;
};

}  // namespace gradmesh::fuzz

#endif  // GRADMESH_TESTS_FUZZ_PARSER_TEST_H_

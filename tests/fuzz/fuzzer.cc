// The entry points of libFuzzer. GRADMESH_FUZZ_TARGET picks the target; without it, the program
// lists them. It adds the target's seeds to the corpus, which is the last argument.

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "tests/fuzz/targets.h"

namespace {

const gradmesh::fuzz::Target* target = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const char* const name = std::getenv("GRADMESH_FUZZ_TARGET");
  if (name != nullptr) target = gradmesh::fuzz::FindTarget(name);
  if (target == nullptr) {
    for (const auto& each : gradmesh::fuzz::Targets()) std::cout << each.name << '\n';
    std::exit(name == nullptr ? 0 : 2);
  }
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int number = 0;
  for (const std::string& seed : target->seeds()) {
    std::ofstream(corpus / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  const gradmesh::fuzz::Verdict verdict =
      target->check({reinterpret_cast<const char*>(bytes), size});
  if (verdict.ok()) return 0;
  std::cerr << verdict.status().message() << '\n';
  std::abort();
}

#include "tests/conformance/store_test.h"

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <set>

#include "absl/time/clock.h"
#include "common/base/status.h"

namespace gradmesh {
namespace {

std::vector<std::string> AvailableStores() {
  if (std::getenv("GRADMESH_TEST_BUCKET") != nullptr) return {"S3"};
  return {"Local", "Nfs"};
}

}  // namespace

void StoreTest::SetUp() {
  scratch_ = std::filesystem::temp_directory_path() / "gradmesh-XXXXXX";
  ASSERT_NE(mkdtemp(scratch_.data()), nullptr);
  const char* const bucket = std::getenv("GRADMESH_TEST_BUCKET");
  root_ = bucket == nullptr ? JoinPath(scratch_, "store") : JoinPath(bucket, FileName(scratch_));
  ASSERT_THAT(files().MakeDirectories(root_), IsOk());
  earlier_drafts_ = Drafts();
}

void StoreTest::TearDown() {
  EXPECT_EQ(Drafts(), 0);
  std::filesystem::remove_all(scratch_);
}

std::string StoreTest::Get(std::string_view name) {
  absl::StatusOr<std::string> contents = ReadFile(other(), At(name), INT64_MAX);
  return contents.ok() ? *std::move(contents) : contents.status().ToString();
}

std::vector<std::string> StoreTest::Names(std::string_view folder) {
  const auto names = ListIfExists(other(), At(folder));
  EXPECT_THAT(names, IsOk());
  return names.value_or(std::vector<std::string>());
}

int StoreTest::Drafts() const {
  const char* const uploads = std::getenv("GRADMESH_TEST_UPLOADS");
  std::set<std::string> drafts;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator
           entry(uploads == nullptr ? root_ : uploads, error),
       end;
       !error && entry != end; entry.increment(error)) {
    const std::string path = entry->path();
    if (IsDraftName(path)) drafts.insert(path);
    // MinIO keeps the parts of each upload in one folder.
    if (FileName(path).starts_with("part.")) drafts.insert(ParentOf(path));
  }
  return static_cast<int>(drafts.size()) - earlier_drafts_;
}

std::string Noise(int64_t size, uint64_t seed) {
  constexpr int64_t kStride = 509;
  std::string bytes(size, static_cast<char>('a' + seed));
  for (int64_t at = 0; at + 8 <= size; at += kStride) std::memcpy(&bytes[at], &at, 8);
  return bytes;
}

bool Eventually(absl::FunctionRef<bool()> condition) {
  const absl::Time deadline = absl::Now() + absl::Minutes(2);
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(50));
  }
  return true;
}

INSTANTIATE_TEST_SUITE_P(Each, StoreTest, testing::ValuesIn(AvailableStores()),
                         [](const auto& store) { return store.param; });

}  // namespace gradmesh

// Ranks read prepared data through checksums, from a disk or through their host's cache.

#include <csignal>
#include <filesystem>
#include <future>
#include <numeric>
#include <random>

#include "absl/log/absl_check.h"
#include "common/job/failure.h"
#include "common/storage/checksums.h"
#include "common/storage/forwarding_file_system.h"
#include "tests/unit/status_matchers.h"
#include "worker/data/checked_file.h"
#include "worker/data/prepared_folder.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kChunk = LocalChunks::kChunkBytes;
constexpr int64_t kItemsInChunk = kChunk / 8;
// The file ends in the middle of a page, and of its sixth chunk.
constexpr int64_t kItems = 5 * kItemsInChunk + 300;
constexpr char kUrl[] = "s3://bucket/entry";

// Shows a folder as kUrl, counts the requests for its column, and injects outages.
class CountingStore final : public ForwardingFileSystem {
 public:
  explicit CountingStore(std::string folder) : folder_(std::move(folder)) {}

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    if (is_down) return OutageError("the store is down");
    if (FileName(path) == "column") ++fetches;
    return LocalFileSystem().Open(JoinPath(folder_, FileName(path)));
  }

  std::atomic<int> fetches = 0;
  bool is_down = false;

 private:
  absl::Status Forward(std::span<const std::string>, Access, Call call) override {
    return call(LocalFileSystem());
  }

  const std::string folder_;
};

// The entry has one column, whose item i is i + 1.
class PreparedDataTest : public testing::Test {
 protected:
  using Opened = std::shared_ptr<const CheckedFile>;

  PreparedDataTest() {
    std::vector<int64_t> items(kItems);
    std::iota(items.begin(), items.end(), 1);
    const std::string_view bytes(reinterpret_cast<const char*>(items.data()), kItems * 8);
    BlockChecksums checksums(kPreparedBlockBytes);
    checksums.Add(bytes);
    v1::PreparedManifest manifest;
    v1::PreparedManifest::File& listed = (*manifest.mutable_files())["column"];
    listed.set_bytes(checksums.bytes());
    listed.mutable_checksums()->Assign(checksums.values().begin(), checksums.values().end());
    ABSL_CHECK_OK(WriteFile(LocalFileSystem(), column_, bytes));
    ABSL_CHECK_OK(WritePreparedManifest(LocalFileSystem(), folder_, manifest));
  }
  ~PreparedDataTest() override { std::filesystem::remove_all(folder_); }

  Opened OnDisk(int64_t memory_bytes = 0) const {
    return PreparedFolder::Open(LocalFileSystem(), folder_, {.memory_bytes = memory_bytes})
        ->OpenFile("column")
        .value();
  }
  Opened InStore(int64_t limit = 10 * kChunk, int64_t memory_bytes = 0) {
    return PreparedFolder::Open(store_, kUrl, {local_, limit, memory_bytes})
        ->OpenFile("column")
        .value();
  }
  std::string LocalFile() const { return JoinPath(local_, LocalFileSystem().List(local_)->at(0)); }

  // Reads `count` items at each of `firsts`. Wrong items give INTERNAL.
  static absl::Status Read(const Opened& file, std::vector<int64_t> firsts, int64_t count = 1) {
    std::vector<int64_t> got(firsts.size() * count);
    GM_RETURN_IF_ERROR(file->Gather<int64_t>(firsts.size(), [&](size_t i) {
      return CheckedFile::Piece<int64_t>{firsts[i], count, &got[i * count]};
    }));
    for (int64_t i = 0; i < std::ssize(got); ++i) {
      if (got[i] != firsts[i / count] + i % count + 1) return absl::InternalError("a wrong item");
    }
    return absl::OkStatus();
  }
  static void Zero(const std::string& path, int64_t offset) {
    ABSL_CHECK_OK(LocalFileSystem().Edit(path).value()->WriteAt(offset, std::string(8, '\0')));
  }

  const std::string folder_ =
      JoinPath(testing::TempDir(), absl::StrCat("prepared-", std::random_device()()));
  const std::string column_ = JoinPath(folder_, "column");
  const std::string local_ = JoinPath(folder_, "local");
  CountingStore store_{folder_};
};

TEST_F(PreparedDataTest, ABlockIsCheckedWhenItIsFirstRead) {
  Zero(column_, kChunk);
  for (const Opened& file : {OnDisk(), OnDisk(10 * kChunk), InStore(), InStore(0, 10 * kChunk)}) {
    EXPECT_THAT(Read(file, {0, kItems - 1}), IsOk());
    EXPECT_TRUE(IsDamagedPreparedData(Read(file, {kItemsInChunk + 5})));
    EXPECT_TRUE(IsDamagedPreparedData(Read(file, {kItemsInChunk - 1}, 2)));
  }
}

TEST_F(PreparedDataTest, LaterDamageDoesNotReachAFileThatFitsInMemory) {
  const Opened file = OnDisk(10 * kChunk);
  EXPECT_THAT(Read(file, {0}, kItems), IsOk());
  std::filesystem::resize_file(column_, 0);
  EXPECT_THAT(Read(file, {0}, kItems), IsOk());
}

TEST_F(PreparedDataTest, AMappedFileThatIsCutShortIsDamage) {
  const std::vector files = {OnDisk(), OnDisk(), OnDisk()};
  for (const Opened& file : files) EXPECT_THAT(Read(file, {0}, kItems), IsOk());
  // The first two read zeros with no signal, and the third gets SIGBUS.
  std::filesystem::resize_file(column_, (kItems - 10) * 8);
  EXPECT_TRUE(IsDamagedPreparedData(Read(files[0], {kItems - 5})));
  std::filesystem::resize_file(column_, 800);
  EXPECT_TRUE(IsDamagedPreparedData(Read(files[1], {101})));
  EXPECT_TRUE(IsDamagedPreparedData(Read(files[2], {kItemsInChunk})));
}

TEST_F(PreparedDataTest, AnyOtherBusErrorStillEndsTheProcess) {
  const Opened file = OnDisk();
  EXPECT_DEATH(raise(SIGBUS), "");
}

TEST_F(PreparedDataTest, AMissingFileAndADamagedManifestAreDamage) {
  std::filesystem::remove(column_);
  EXPECT_TRUE(IsDamagedPreparedData(Read(InStore(), {0})));
  EXPECT_TRUE(IsDamagedPreparedData(
      PreparedFolder::Open(LocalFileSystem(), folder_, {})->OpenFile("column").status()));
  Zero(JoinPath(folder_, kPreparedManifest), 100);
  EXPECT_TRUE(IsDamagedPreparedData(ReadPreparedManifest(store_, kUrl).status()));
}

TEST_F(PreparedDataTest, AnOutageIsNoDamage) {
  const Opened file = InStore();
  store_.is_down = true;
  EXPECT_TRUE(IsOutage(Read(file, {0})));
  EXPECT_TRUE(IsOutage(PreparedFolder::Open(store_, kUrl, {}).status()));
  store_.is_down = false;
  EXPECT_THAT(Read(file, {0}), IsOk());
}

TEST_F(PreparedDataTest, AHostFetchesOnlyWhatIsReadAndOnlyOnce) {
  for (int start = 0; start < 2; ++start) {
    const Opened file = InStore();
    for (int step = 0; step < 2; ++step) EXPECT_THAT(Read(file, {7, kItems - 1, 9}), IsOk());
    EXPECT_EQ(store_.fetches, 2);
  }
}

TEST_F(PreparedDataTest, ALocalChunkThatIsDamagedIsFetchedAgain) {
  EXPECT_THAT(Read(InStore(), {0}), IsOk());
  Zero(LocalFile(), 0);
  const Opened file = InStore();
  EXPECT_THAT(Read(file, {0}), IsOk());
  EXPECT_THAT(Read(InStore(), {0}), IsOk());
  EXPECT_EQ(store_.fetches, 2);

  std::filesystem::resize_file(LocalFile(), 4);
  for (int step = 0; step < 2; ++step) EXPECT_THAT(Read(file, {1}), IsOk());
  EXPECT_EQ(store_.fetches, 3);
}

TEST_F(PreparedDataTest, RanksShuffleThroughACacheThatIsSmallerThanTheData) {
  constexpr int64_t kLimit = 3 * kChunk;
  const auto rank = [](const Opened& file, int seed) {
    std::mt19937 random(seed);
    for (int step = 0; step < 100; ++step) {
      // Most steps stay in one chunk, and so read a slot that another rank is about to take.
      const int64_t range = step % 10 == 0 ? kItems : kItemsInChunk;
      std::vector<int64_t> rows(8);
      for (int64_t& row : rows) row = random() % (range - 3000);
      GM_RETURN_IF_ERROR(Read(file, rows, 3000));
    }
    return absl::OkStatus();
  };
  std::vector<std::future<absl::Status>> ranks(3);
  for (int i = 0; i < 3; ++i) ranks[i] = std::async(std::launch::async, rank, InStore(kLimit), i);
  for (auto& each : ranks) EXPECT_THAT(each.get(), IsOk());

  EXPECT_GT(store_.fetches, 6);
  EXPECT_EQ(LocalFileSystem().List(local_)->size(), 1);
  EXPECT_LE(std::filesystem::file_size(LocalFile()), kLimit);
}

}  // namespace
}  // namespace gradmesh::data

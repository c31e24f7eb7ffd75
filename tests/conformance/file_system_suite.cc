// The contract of common/storage/file_system.h, and of the file systems that wrap another.

#include <algorithm>
#include <functional>
#include <future>
#include <thread>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/storage/log_spool.h"
#include "common/storage/mount_guard.h"
#include "common/storage/s3/part_sizes.h"
#include "tests/conformance/store_test.h"

namespace gradmesh {
namespace {

using absl::StatusCode;
using testing::Not;

constexpr int64_t kPart = s3::PartBytes(1, 0);

// Begins a file that is so large that an object store has been sent a part of it.
std::unique_ptr<Writer> BeginLargeFile(FileSystem& files, const std::string& path) {
  std::unique_ptr<Writer> writer = files.Create(path, 0).value();
  EXPECT_THAT(writer->Append(Noise(kPart)), IsOk());
  EXPECT_THAT(writer->Append(Noise(kPart + 1)), IsOk());
  return writer;
}

TEST_P(StoreTest, AMissingPathIsNotFound) {
  Put("folder/file", "x");

  for (const std::string& path : {At("none"), At("fold"), At("folder/fil"), At("folder/file/in")}) {
    SCOPED_TRACE(path);
    EXPECT_THAT(files().Open(path), FailsWith(StatusCode::kNotFound, path));
    EXPECT_THAT(files().List(path), FailsWith(StatusCode::kNotFound, path));
    EXPECT_THAT(files().Move(path, At("to")), FailsWith(StatusCode::kNotFound, path));
    EXPECT_EQ(files().Exists(path), absl::StatusOr<bool>(false));
    EXPECT_THAT(files().RemoveAll(path), IsOk());
    EXPECT_THAT(files().RemoveDrafts({path}), IsOk());
  }
  EXPECT_TRUE(files().Exists(At("folder")).value());
  EXPECT_EQ(Get("folder/file"), "x");
}

TEST_P(StoreTest, AFileIsReadInRangesAndMapped) {
  for (const int64_t size : {0, 1, 300'000}) {
    const std::string bytes = Noise(size);
    Put("a/b/file", bytes);
    std::unique_ptr<File> file = other().Open(At("a/b/file")).value();

    EXPECT_EQ(file->Size().value(), size);
    for (const int64_t offset : {size / 2, int64_t{0}, size - size / 9, size, size + 5}) {
      std::string buffer(70'000, '?');
      buffer.resize(file->ReadAt(offset, buffer).value());
      EXPECT_TRUE(buffer == bytes.substr(std::min(offset, size), 70'000)) << offset;
    }
    const auto mapped = file->Map().value();
    file.reset();
    EXPECT_TRUE(*mapped == bytes);
  }
}

TEST_P(StoreTest, AFileAppearsWholeAtItsCommit) {
  Put("old", "earlier");
  const auto replacing = BeginLargeFile(files(), At("old"));
  const auto fresh = files().Create(At("new"), 0).value();
  ASSERT_THAT(fresh->Append("fresh"), IsOk());

  EXPECT_EQ(Get("old"), "earlier");
  EXPECT_FALSE(other().Exists(At("new")).value());
  ASSERT_THAT(replacing->Commit(), IsOk());
  ASSERT_THAT(fresh->Commit(), IsOk());

  EXPECT_TRUE(Get("old") == Noise(kPart) + Noise(kPart + 1));
  EXPECT_EQ(Get("new"), "fresh");
  EXPECT_THAT(Names(), ElementsAre("new", "old"));
}

TEST_P(StoreTest, OfTwoWritersTheLastToCommitWins) {
  const auto first = files().Create(At("file"), 0).value();
  const auto second = other().Create(At("file"), 0).value();
  ASSERT_THAT(first->Append("the longer text"), IsOk());
  ASSERT_THAT(second->Append("short"), IsOk());

  ASSERT_THAT(first->Commit(), IsOk());
  EXPECT_EQ(Get("file"), "the longer text");
  ASSERT_THAT(second->Commit(), IsOk());
  EXPECT_EQ(Get("file"), "short");
}

TEST_P(StoreTest, AnAbandonedWriterLeavesNothing) {
  Put("old", "earlier");
  {
    const auto large = BeginLargeFile(files(), At("old"));
    EXPECT_TRUE(Eventually([&] { return Drafts() == 1; }));
    EXPECT_THAT(files().Create(At("new"), 0).value()->Append("small"), IsOk());
  }
  EXPECT_EQ(Drafts(), 0);
  EXPECT_THAT(Names(), ElementsAre("old"));
  EXPECT_EQ(Get("old"), "earlier");
}

TEST_P(StoreTest, AFileThatCannotFitFailsAtOnce) {
  EXPECT_THAT(files().Create(At("huge"), int64_t{1} << 60), Not(IsOk()));
  EXPECT_THAT(Names(), IsEmpty());
}

TEST_P(StoreTest, TheStartIsRewrittenAtAnySize) {
  // The sizes of the first piece and of the whole lie on both sides of the end of a part.
  for (const auto& [start, size] : std::vector<std::pair<int64_t, int64_t>>{
           {5, 9000}, {5, kPart}, {5, kPart + 1}, {kPart + 3, kPart + 10}}) {
    const std::string bytes = Noise(size);
    const auto writer = files().Create(At("file"), size).value();
    ASSERT_THAT(writer->Append(std::string(start, '?')), IsOk());
    for (int64_t at = start; at < size; at += 3'000'001) {
      ASSERT_THAT(writer->Append(std::string_view(bytes).substr(at, 3'000'001)), IsOk());
    }
    ASSERT_THAT(writer->RewriteStart(std::string_view(bytes).substr(0, start)), IsOk());
    ASSERT_THAT(writer->Commit(), IsOk());
    EXPECT_TRUE(Get("file") == bytes) << start << " of " << size;
  }
}

TEST_P(StoreTest, AFileIsAppendedWholeOrInPart) {
  const std::string bytes = Noise(s3::kSmallestPart + 7);
  // An object store copies by name, which must be escaped.
  Put("a b+c%41é&", bytes);
  const auto source = files().Open(At("a b+c%41é&")).value();

  for (const auto& [before, count] : std::vector<std::pair<std::string, int64_t>>{
           {"", 100}, {"", s3::kSmallestPart}, {"head", std::ssize(bytes)}}) {
    const auto writer = files().Create(At("copy"), 0).value();
    ASSERT_THAT(writer->Append(before), IsOk());
    ASSERT_THAT(writer->AppendFile(*source, count), IsOk());
    ASSERT_THAT(writer->Append("tail"), IsOk());
    ASSERT_THAT(writer->Commit(), IsOk());
    EXPECT_TRUE(Get("copy") == before + bytes.substr(0, count) + "tail") << count;
  }
  EXPECT_THAT(files().Create(At("copy"), 0).value()->AppendFile(*source, std::ssize(bytes) + 1),
              FailsWith(StatusCode::kDataLoss, "shrank"));
}

TEST_P(StoreTest, AFileThatIsReplacedNeverReadsAsAMixture) {
  const std::string old = Noise(1 << 20);
  Put("file", old);
  const auto file = other().Open(At("file")).value();
  std::string buffer(100, '?');
  ASSERT_THAT(file->ReadAt(0, buffer), IsOk());

  Put("file", Noise(1 << 20, /*seed=*/1));

  if (const auto count = file->ReadAt(900'000, buffer); count.ok()) {
    EXPECT_EQ(buffer, old.substr(900'000, 100));
  } else {
    EXPECT_THAT(count, FailsWith(StatusCode::kFailedPrecondition, "has changed"));
  }
}

TEST_P(StoreTest, AFolderIsListedAndRemovedBeyondOnePage) {
  constexpr int kThreads = 8;
  std::vector<std::string> names(1010);
  for (size_t i = 0; i < names.size(); ++i) names[i] = absl::StrFormat("%04d", i);
  {
    std::vector<std::jthread> writers;
    writers.reserve(kThreads);
    for (size_t first = 0; first < kThreads; ++first) {
      writers.emplace_back([&, first] {
        for (size_t i = first; i < names.size(); i += kThreads) {
          Put("many/" + names[i] + (i % 100 == 5 ? "/inner" : ""), "");
        }
      });
    }
  }

  EXPECT_EQ(Names("many"), names);
  EXPECT_EQ(other().Glob(At("many/*9")).value().size(), 101);
  EXPECT_THAT(files().RemoveAll(At("many")), IsOk());
  EXPECT_FALSE(other().Exists(At("many")).value());
}

TEST_P(StoreTest, NamesAreSortedWithoutTheSlashOfAFolder) {
  for (const char* name : {"a/inner", "a-b", "a.b/inner", "a0", "B"}) Put(name, "");
  EXPECT_THAT(Names(), ElementsAre("B", "a", "a-b", "a.b", "a0"));
}

TEST_P(StoreTest, GlobsMatchAsInAShell) {
  for (const char* name : {"d1/a.csv", "d1/b.csv", "d1/.hidden.csv", "d1/deep/c.csv", "d2/a.csv",
                           "d2/a.txt", "d3", "star*", "stars"}) {
    Put(name, "");
  }
  const auto matches = [&](const char* pattern) {
    std::vector<std::string> paths = other().Glob(At(pattern)).value();
    for (std::string& path : paths) path.erase(0, root().size() + 1);
    return paths;
  };

  EXPECT_THAT(matches("d1/*.csv"), ElementsAre("d1/a.csv", "d1/b.csv"));
  EXPECT_THAT(matches("d?/a.csv"), ElementsAre("d1/a.csv", "d2/a.csv"));
  EXPECT_THAT(matches("*/*/*"), ElementsAre("d1/deep/c.csv"));
  EXPECT_THAT(matches("d[!1]"), ElementsAre("d2", "d3"));
  EXPECT_THAT(matches("d1/.h*"), ElementsAre("d1/.hidden.csv"));
  EXPECT_THAT(matches("d2/a.txt"), ElementsAre("d2/a.txt"));
  EXPECT_THAT(matches("star\\*"), ElementsAre("star*"));
  EXPECT_THAT(matches("d2/a"), IsEmpty());
  EXPECT_THAT(matches("none/*"), IsEmpty());
}

TEST_P(StoreTest, OddNamesAreKeptAsTheyAre) {
  for (const std::string name : {"a b", " both ends ", "a+b", "100%", "%41%2F", "données-数据-🙂",
                                 "a&amp;<b>", "it's \"so\"", "k=v;#?", "tab\tand\x01"}) {
    SCOPED_TRACE(name);
    const std::string path = JoinPath(name, name);
    Put(path, name);

    EXPECT_EQ(Get(path), name);
    EXPECT_THAT(Names(), ElementsAre(name));
    EXPECT_THAT(other().Glob(At("*/*")).value(), ElementsAre(At(path)));
    EXPECT_THAT(files().RemoveAll(At(name)), IsOk());
    ASSERT_THAT(Names(), IsEmpty());
  }
}

TEST_P(StoreTest, AMoveReplacesItsTarget) {
  for (const int64_t size : {int64_t{0}, int64_t{10}, s3::kSmallestPart}) {
    Put("from", Noise(size));
    Put("to", "earlier");

    EXPECT_THAT(files().Move(At("from"), At("to")), IsOk());

    EXPECT_THAT(Names(), ElementsAre("to"));
    EXPECT_TRUE(Get("to") == Noise(size)) << size;
  }
  Put("to", "itself");
  EXPECT_THAT(files().Move(At("to"), At("to")), IsOk());
  EXPECT_EQ(Get("to"), "itself");
}

TEST_P(StoreTest, RemovingSparesNamesWithTheSameStart) {
  for (const char* name : {"1/a", "1/deep/b", "10/a", "1.log", "2", "20"}) Put(name, "");

  EXPECT_THAT(files().RemoveAll(At("1")), IsOk());
  EXPECT_THAT(files().RemoveAll(At("2")), IsOk());

  EXPECT_THAT(Names(), ElementsAre("1.log", "10", "20"));
}

TEST_P(StoreTest, DraftsAreRemovedOnlyWhereAsked) {
  Put("1/done", "kept");
  const auto in_folder = BeginLargeFile(files(), At("1/deep/it's a+b%41"));
  const auto named = BeginLargeFile(files(), At("file"));
  const auto spared = BeginLargeFile(files(), At("10/file"));
  ASSERT_TRUE(Eventually([&] { return Drafts() == 3; }));

  EXPECT_THAT(other().RemoveDrafts({At("1"), At("file")}), IsOk());

  EXPECT_EQ(Drafts(), 1);
  EXPECT_THAT(named->Commit(), FailsWith(StatusCode::kUnavailable, At("file")));
  EXPECT_FALSE(other().Exists(At("file")).value());
  EXPECT_THAT(spared->Commit(), IsOk());
  EXPECT_EQ(Get("1/done"), "kept");
}

TEST_P(StoreTest, ALockHoldsBetweenHosts) {
  std::unique_ptr<FileLock> lock = files().Lock(At("lock"), "first").value();

  EXPECT_THAT(other().Lock(At("lock"), "second"), FailsWith(StatusCode::kAlreadyExists, "locked"));
  EXPECT_EQ(Get("lock"), "first");

  lock.reset();
  EXPECT_FALSE(other().Exists(At("lock")).value());
  EXPECT_THAT(other().Lock(At("lock"), "second"), IsOk());
}

TEST_P(StoreTest, OneOfTwoHostsTakesOverTheLockOfADeadProcess) {
  Put("lock", "a process that has died");

  auto race = std::async(std::launch::async, [&] { return other().Lock(At("lock"), "second"); });
  const auto first = files().Lock(At("lock"), "first");
  const auto second = race.get();

  EXPECT_THAT(first.ok() ? second : first, FailsWith(StatusCode::kAlreadyExists, "locked"));
  EXPECT_EQ(Get("lock"), first.ok() ? "first" : "second");
}

TEST_P(StoreTest, ALogGrowsAndIsCutThroughASpool) {
  Put("job/log", "one\n");
  LogSpool spool(files(), JoinPath(scratch(), "spool"), absl::InfiniteDuration());

  ASSERT_THAT(AppendToFile(spool, At("job/log"), "two\n"), IsOk());
  EXPECT_EQ(ReadFile(spool, At("job/log"), 99).value(), "one\ntwo\n");
  ASSERT_THAT(spool.SyncDirectory(At("job")), IsOk());
  EXPECT_EQ(Get("job/log"), "one\ntwo\n");

  const auto log = spool.Edit(At("job/log")).value();
  ASSERT_THAT(log->Resize(4), IsOk());
  ASSERT_THAT(log->WriteAt(4, "TWO\n"), IsOk());
  ASSERT_THAT(log->Sync(), IsOk());
  EXPECT_EQ(Get("job/log"), "one\nTWO\n");

  ASSERT_THAT(spool.RemoveAll(At("job")), IsOk());
  ASSERT_THAT(spool.SyncDirectory(root()), IsOk());
  EXPECT_THAT(Names(), IsEmpty());
}

TEST_P(StoreTest, ALongLogKeepsItsStart) {
  Put("log", Noise(kPart + 1));
  LogSpool spool(files(), JoinPath(scratch(), "spool"), absl::InfiniteDuration());

  ASSERT_THAT(AppendToFile(spool, At("log"), "more"), IsOk());
  ASSERT_THAT(spool.SyncDirectory(root()), IsOk());

  EXPECT_TRUE(Get("log") == Noise(kPart + 1) + "more");
}

TEST_P(StoreTest, ASpoolStoresWhatAnEarlierOneHasLeftUnlessThatIsOutdated) {
  const std::string folder = JoinPath(scratch(), "spool");
  std::vector<std::string> copies;
  {
    const LogSpool earlier(files(), folder, absl::InfiniteDuration());
    copies = {earlier.LocalPathOf(At("log")), earlier.LocalPathOf(At("outdated"))};
  }
  for (const std::string& copy : copies) {
    ASSERT_THAT(WriteFile(IsUrl(At("")) ? LocalFileSystem() : files(), copy, "line\n"), IsOk());
  }
  Put("outdated", "line\nfrom another host\n");

  LogSpool spool(files(), folder, absl::InfiniteDuration());
  ASSERT_THAT(spool.SyncDirectory(ParentOf(At("log"))), IsOk());

  EXPECT_EQ(Get("log"), "line\n");
  EXPECT_EQ(Get("outdated"), "line\nfrom another host\n");
}

TEST_P(StoreTest, AGuardTakesAWrongMarkerForAnOutage) {
  for (const char* name : {"a/id", "b/id", "c/file"}) Put(name, "ours");
  const auto guarded =
      GuardMounts(files(), {{At("a/id"), "ours"}, {At("b/id"), "theirs"}, {At("c/id"), "ours"}});

  EXPECT_THAT(WriteFile(*guarded, At("a/new"), ""), IsOk());
  EXPECT_THAT(guarded->Open(At("a/none")), FailsWith(StatusCode::kNotFound, "none"));
  for (const std::string& folder : {At("b"), At("c")}) {
    EXPECT_PRED1(IsOutage, WriteFile(*guarded, folder + "/new", ""));
    EXPECT_PRED1(IsOutage, guarded->Exists(folder + "/none").status());
    EXPECT_PRED1(IsOutage, guarded->List(folder).status());
    EXPECT_PRED1(IsOutage, guarded->RemoveAll(folder));
  }
  EXPECT_THAT(Names("b"), ElementsAre("id"));
  EXPECT_THAT(Names("c"), ElementsAre("file"));

  Put("c/id", "ours");
  EXPECT_THAT(WriteFile(*guarded, At("c/new"), ""), IsOk());
}

TEST_P(StoreTest, InAnOutageNothingIsMissingAndAfterItAllWorks) {
  const char* const outage = std::getenv("GRADMESH_TEST_OUTAGE");
  if (outage == nullptr) GTEST_SKIP() << "this store has no outages";
  Put("file", "kept");
  Put("log", "one\n");
  const auto file = files().Open(At("file")).value();
  LogSpool spool(files(), JoinPath(scratch(), "spool"), absl::InfiniteDuration());
  const auto log = spool.Edit(At("log")).value();
  const std::vector<std::function<absl::Status()>> calls = {
      [&] { return files().Open(At("file")).status(); },
      [&] { return file->Map().status(); },
      [&] { return files().Exists(At("file")).status(); },
      [&] { return files().List(root()).status(); },
      [&] { return files().Glob(At("*")).status(); },
      [&] { return WriteFile(files(), At("file"), "lost"); },
      [&] { return files().Move(At("file"), At("moved")); },
      [&] { return files().RemoveAll(At("file")); },
      [&] { return files().RemoveDrafts({root()}); },
      [&] { return files().Lock(At("lock"), "owner").status(); }};

  ASSERT_THAT(WriteFile(LocalFileSystem(), outage, ""), IsOk());
  EXPECT_THAT(log->WriteAt(4, "two\n"), IsOk());
  // So many failures would use up a budget of retries that only successes refill.
  std::vector<std::future<absl::Status>> answers(3 * calls.size());
  for (size_t i = 0; i < answers.size(); ++i) {
    answers[i] = std::async(std::launch::async, calls[i % calls.size()]);
  }
  EXPECT_PRED1(IsOutage, log->Sync());
  for (std::future<absl::Status>& answer : answers) EXPECT_PRED1(IsOutage, answer.get());
  ASSERT_THAT(LocalFileSystem().RemoveAll(outage), IsOk());

  EXPECT_THAT(log->Sync(), IsOk());
  EXPECT_EQ(Get("log"), "one\ntwo\n");
  EXPECT_EQ(Get("file"), "kept");
  EXPECT_THAT(Names(), ElementsAre("file", "log"));
}

TEST(PartSizesTest, TheLargestObjectKeepsWithinTheLimitsOfS3) {
  for (const int64_t expected : {int64_t{0}, int64_t{100} << 30, s3::kLargestObject}) {
    int64_t total = 0;
    for (int number = 1; number <= s3::kMostParts; ++number) {
      const int64_t bytes = s3::PartBytes(number, expected);
      ASSERT_GE(bytes, int64_t{5} << 20);
      ASSERT_LE(bytes, int64_t{5} << 30);
      total += bytes;
    }
    EXPECT_GE(total, int64_t{5} << 40) << expected;
  }
  EXPECT_EQ(s3::kMostParts, 10'000);
}

TEST_P(StoreTest, OnlyOnNfsDoUnalignedSlicesOfTwoHostsOverwriteEachOther) {
  Put("file", "........");
  if (IsUrl(root())) {
    EXPECT_THAT(files().Edit(At("file")), FailsWith(StatusCode::kUnimplemented, "in place"));
    return;
  }
  const auto first = files().Edit(At("file")).value();
  const auto second = other().Edit(At("file")).value();

  ASSERT_THAT(first->WriteAt(0, "aaaa"), IsOk());
  ASSERT_THAT(second->WriteAt(4, "bbbb"), IsOk());

  EXPECT_EQ(Get("file"), GetParam() == "Nfs" ? "....bbbb" : "aaaabbbb");
}

TEST(NfsClientTest, ALockOnADirectoryHoldsOnlyWithinOneHost) {
  doubles::NfsClient first(LocalFileSystem());
  doubles::NfsClient second(LocalFileSystem());
  const auto lock = first.Lock(testing::TempDir(), "first").value();

  EXPECT_THAT(first.Lock(testing::TempDir(), ""), FailsWith(StatusCode::kAlreadyExists, "locked"));
  EXPECT_THAT(second.Lock(testing::TempDir(), ""), IsOk());
}

}  // namespace
}  // namespace gradmesh

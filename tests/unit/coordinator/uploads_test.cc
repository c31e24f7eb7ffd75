#include "coordinator/persistence/uploads.h"

#include <filesystem>
#include <functional>
#include <thread>

#include "absl/log/check.h"
#include "absl/synchronization/notification.h"
#include "common/base/status.h"
#include "common/storage/forwarding_file_system.h"
#include "common/system/process/scratch_directory.h"
#include "tests/unit/status_matchers.h"

namespace gradmesh::coordinator {
namespace {

using absl::StatusCode;

// A disk on which a test can fail or delay the calls for a path.
class HookedDisk final : public ForwardingFileSystem {
 public:
  std::function<absl::Status(const std::string&)> hook = [](const std::string&) {
    return absl::OkStatus();
  };

 private:
  absl::Status Forward(std::span<const std::string> paths, Access /*access*/, Call call) override {
    GM_RETURN_IF_ERROR(hook(paths[0]));
    return call(LocalFileSystem());
  }
};

class UploadStore : public testing::Test {
 protected:
  UploadStore() { Restart(); }

  void Restart(int64_t limit = INT64_MAX) {
    uploads_.reset();
    uploads_ = Uploads::Open(disk_, scratch_->path(), limit).value();
  }

  static v1::UploadChunkRequest Chunk(std::string_view file, int64_t begin, int64_t end) {
    v1::UploadChunkRequest request;
    request.set_sha256(Digest().Add(file).Finish());
    request.set_size(std::ssize(file));
    request.set_offset(begin);
    request.set_data(file.substr(begin, end - begin));
    return request;
  }
  absl::StatusOr<v1::UploadChunkResponse> Send(std::string_view file, int64_t begin, int64_t end) {
    return uploads_->Add("ann", Chunk(file, begin, end));
  }
  std::string PathOf(std::string_view file) const {
    return uploads_->PathOf("ann", Digest().Add(file).Finish()).value();
  }
  v1::FileAccess AccessTo(std::string_view file) const {
    v1::FileAccess access;
    (*access.mutable_uploads())["/laptop/rows.csv"] = PathOf(file);
    return access;
  }
  size_t CountFiles() const {
    return ListIfExists(LocalFileSystem(), JoinPath(scratch_->path(), "ann"))->size();
  }

  const std::unique_ptr<ScratchDirectory> scratch_ = ScratchDirectory::Create().value();
  HookedDisk disk_;
  std::unique_ptr<Uploads> uploads_;
};

TEST_F(UploadStore, RefusesAFileLargerThanTheFreeSpaceBeforeItsFirstChunk) {
  constexpr int64_t kExabyte = int64_t{1} << 60;
  Restart(kExabyte);
  ASSERT_THAT(Send("first", 0, 5), IsOk());
  v1::UploadChunkRequest request = Chunk("huge", 0, 0);
  request.set_size(kExabyte - 1'000'000);

  EXPECT_THAT(uploads_->Add("ann", request),
              FailsWith(StatusCode::kResourceExhausted, "No space left on device"));
  EXPECT_EQ(CountFiles(), 1);
  EXPECT_THAT(Send("other", 0, 5), IsOk());
}

TEST_F(UploadStore, AFailedOrAbandonedTransferLeavesNoDraftAndFreesItsQuota) {
  Restart(1'000'000);
  ASSERT_THAT(Send("first", 0, 2), IsOk());
  EXPECT_THAT(Send("second", 0, 2), FailsWith(StatusCode::kResourceExhausted, "limit"));
  uploads_->Sweep();
  EXPECT_EQ(CountFiles(), 1);
  uploads_->Sweep(absl::Now() + absl::Minutes(11));
  EXPECT_EQ(CountFiles(), 0);

  ASSERT_THAT(Send("second", 0, 2), IsOk());
  v1::UploadChunkRequest wrong = Chunk("second", 2, 6);
  wrong.set_data("xxxx");
  EXPECT_THAT(uploads_->Add("ann", wrong), FailsWith(StatusCode::kDataLoss, "SHA-256"));
  EXPECT_EQ(CountFiles(), 0);

  // The commit fails, since the draft is gone.
  ASSERT_THAT(Send("third", 0, 2), IsOk());
  ASSERT_THAT(LocalFileSystem().RemoveDrafts({scratch_->path()}), IsOk());
  EXPECT_THAT(Send("third", 2, 5), FailsWith(StatusCode::kAborted, "could not be stored"));
  EXPECT_TRUE(Send("fourth", 0, 6).value().is_complete());
}

TEST_F(UploadStore, BoundsItsOpenDraftsButNotTheFilesThatAClientAsksAbout) {
  const auto file = [](int number) { return absl::StrCat("file ", number); };
  for (int i = 0; i < 100; ++i) ASSERT_THAT(Send(file(i), 0, 0), IsOk());
  EXPECT_EQ(CountFiles(), 0);
  for (int i = 0; i < Uploads::kMostWritersOfOwner; ++i) ASSERT_THAT(Send(file(i), 0, 1), IsOk());

  EXPECT_THAT(Send(file(99), 0, 1), FailsWith(StatusCode::kUnavailable, "try again"));
  EXPECT_THAT(uploads_->Add("bob", Chunk(file(99), 0, 1)), IsOk());
  ASSERT_TRUE(Send(file(0), 1, 6).value().is_complete());
  EXPECT_THAT(Send(file(99), 0, 1), IsOk());
}

TEST_F(UploadStore, RemovesTheDraftsOfEarlierProcessesAtItsStart) {
  ASSERT_THAT(Send("kept", 0, 4), IsOk());
  for (const char* suffix : {".draft", ".draft-0123456789abcdef"}) {
    ASSERT_THAT(WriteFile(LocalFileSystem(), PathOf("lost") + suffix, "lo"), IsOk());
  }
  Restart();
  EXPECT_EQ(CountFiles(), 1);
  EXPECT_THAT(uploads_->CheckComplete(AccessTo("kept")), IsOk());
}

TEST_F(UploadStore, AsksAgainForADamagedFileThatAJobHolds) {
  for (const bool restarts : {false, true}) {
    for (const std::string_view left : {"", "so", "00000", "sound and more"}) {
      SCOPED_TRACE(absl::StrCat(left, restarts ? ", with a restart" : ""));
      Restart(1'000'000);
      ASSERT_TRUE(Send("sound", 0, 5).value().is_complete());
      CHECK_OK(left.empty() ? LocalFileSystem().RemoveAll(PathOf("sound"))
                            : WriteFile(LocalFileSystem(), PathOf("sound"), left));
      if (restarts) Restart(1'000'000);
      uploads_->Hold(AccessTo("sound"));

      EXPECT_FALSE(Send("sound", 0, 0).value().is_complete());
      EXPECT_THAT(uploads_->CheckComplete(AccessTo("sound")),
                  FailsWith(StatusCode::kFailedPrecondition, "rows.csv"));
      EXPECT_TRUE(Send("sound", 0, 5).value().is_complete());
      uploads_->Sweep(absl::Now() + absl::Hours(25));
      EXPECT_EQ(ReadFile(LocalFileSystem(), PathOf("sound"), 100).value_or(""), "sound");

      uploads_->Release(AccessTo("sound"));
      uploads_->Sweep(absl::Now() + absl::Hours(25));
      EXPECT_EQ(CountFiles(), 0);
    }
  }
}

TEST_F(UploadStore, VerifiesALargeFileOverSeveralCallsForAllWhoOfferIt) {
  const std::string zeros(130 << 20, '\0');
  const std::string path = PathOf(zeros);
  ASSERT_THAT(WriteFile(LocalFileSystem(), path, ""), IsOk());
  std::filesystem::resize_file(path, zeros.size());
  Restart();
  v1::UploadChunkRequest request;
  request.set_sha256(FileName(path));
  request.set_size(std::ssize(zeros));

  const v1::UploadChunkResponse first = uploads_->Add("ann", request).value();
  EXPECT_FALSE(first.is_complete());
  EXPECT_TRUE(first.is_verifying());
  EXPECT_GT(first.received(), 0);
  // A second client completes the pass that the first has begun.
  EXPECT_TRUE(uploads_->Add("ann", request).value().is_complete());
  v1::UploadChunkRequest next = request;
  next.set_offset(first.received());
  EXPECT_TRUE(uploads_->Add("ann", next).value().is_complete());

  // A later submission has a whole pass of its own.
  CHECK_OK(LocalFileSystem().Edit(path).value()->WriteAt(std::ssize(zeros) - 1, "x"));
  ASSERT_TRUE(uploads_->Add("ann", request).value().is_verifying());
  const v1::UploadChunkResponse damaged = uploads_->Add("ann", next).value();
  EXPECT_FALSE(damaged.is_complete() || damaged.is_verifying());
  EXPECT_FALSE(uploads_->Add("ann", next).value().is_complete());
}

TEST_F(UploadStore, ADamagedFileIsNotConfirmedAfterItsReplacementIsCutOff) {
  ASSERT_THAT(Send("sound", 0, 5), IsOk());
  CHECK_OK(WriteFile(LocalFileSystem(), PathOf("sound"), "00000"));
  ASSERT_EQ(Send("sound", 0, 2).value().received(), 2);
  Restart(1'000'000);

  const v1::UploadChunkResponse answer = Send("sound", 2, 5).value();

  EXPECT_FALSE(answer.is_complete());
  EXPECT_EQ(answer.received(), 0);
}

TEST_F(UploadStore, AnOutageIsNotTakenForDamage) {
  ASSERT_THAT(Send("sound", 0, 5), IsOk());
  const auto working = std::exchange(disk_.hook, [](const auto&) { return OutageError("away"); });
  EXPECT_TRUE(IsOutage(Send("sound", 0, 0).status()));
  uploads_->Sweep(absl::Now() + absl::Hours(25));
  disk_.hook = working;
  EXPECT_TRUE(Send("sound", 0, 0).value().is_complete());
}

TEST_F(UploadStore, AFileWhoseStorageHangsHoldsUpNoOther) {
  for (const bool sweeps : {false, true}) {
    absl::Notification hangs;
    absl::Notification ends;
    disk_.hook = [&, slow = PathOf("slow")](const std::string& path) {
      if (path != slow) return absl::OkStatus();
      hangs.Notify();
      EXPECT_TRUE(ends.WaitForNotificationWithTimeout(absl::Minutes(1)));
      return absl::OkStatus();
    };
    const std::jthread slow([&] {
      if (sweeps) return uploads_->Sweep(absl::Now() + absl::Hours(25));
      EXPECT_THAT(Send("slow", 0, 4), IsOk());
    });
    hangs.WaitForNotification();
    EXPECT_THAT(Send("quick", 0, 5), IsOk());
    EXPECT_THAT(uploads_->CheckComplete(AccessTo("quick")), IsOk());
    ends.Notify();
  }
}

}  // namespace
}  // namespace gradmesh::coordinator

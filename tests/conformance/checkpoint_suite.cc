// The life of a checkpoint (common/checkpoint/folder.h), on each kind of store.

#include "common/base/status.h"
#include "common/base/version.h"
#include "common/checkpoint/files.h"
#include "common/checkpoint/folder.h"
#include "common/storage/job_files.h"
#include "tests/conformance/store_test.h"

namespace gradmesh::checkpoint {
namespace {

// The folder of a job, with its ranks on one host and its coordinator on another.
class SavingJob {
 public:
  SavingJob(FileSystem& ranks, FileSystem& coordinator, std::string directory)
      : ranks_(ranks), coordinator_(coordinator), directory_(std::move(directory)) {}

  // The checkpoint has two files, whose contents name the attempt.
  v1::CheckpointManifest Stage(int attempt, int64_t step) {
    v1::CheckpointManifest manifest;
    manifest.set_version(kCheckpointVersion);
    manifest.mutable_state()->mutable_position()->set_step(step);
    for (const char* name : {"first", "second"}) {
      *manifest.add_files() = WritePlainFile(ranks_, StagedDirectoryOf(Attempt(attempt), step),
                                             name, absl::StrCat("attempt ", attempt))
                                  .value();
    }
    return manifest;
  }

  absl::Status CommitAs(int attempt, const v1::CheckpointManifest& manifest) {
    return Commit(coordinator_, Attempt(attempt), directory_, manifest);
  }

  void Save(int attempt, int64_t step) {
    EXPECT_THAT(CommitAs(attempt, Stage(attempt, step)), IsOk());
  }

  void Sweep(int attempt, int64_t up_to_step) {
    EXPECT_THAT(RemoveLeftovers(coordinator_, directory_, up_to_step), IsOk());
    EXPECT_THAT(RemoveStaged(coordinator_, Attempt(attempt), up_to_step), IsOk());
  }

  bool IsStaged(int attempt, int64_t step) {
    return ranks_.Exists(StagedDirectoryOf(Attempt(attempt), step)).value();
  }

  // Returns the path of a committed checkpoint's first file.
  std::string FileOf(int64_t step) {
    const std::string folder = DirectoryOf(directory_, step);
    return JoinPath(folder, ReadManifest(ranks_, folder).value().files(0).name());
  }

  // Returns a line such as "10: attempt 1" or "20: damaged" for each checkpoint.
  std::vector<std::string> Listed() {
    const std::vector<v1::Checkpoint> all = List(ranks_, directory_, /*thorough=*/true).value();
    std::vector<std::string> lines;
    lines.reserve(all.size());
    for (const v1::Checkpoint& one : all) {
      lines.push_back(absl::StrCat(
          one.step(), ": ",
          one.damage().empty() ? ReadFile(ranks_, FileOf(one.step()), 99).value() : "damaged"));
    }
    return lines;
  }

 private:
  std::string Attempt(int number) const { return job_files::AttemptDirectory(directory_, number); }

  FileSystem& ranks_;
  FileSystem& coordinator_;
  const std::string directory_;
};

}  // namespace
}  // namespace gradmesh::checkpoint

namespace gradmesh {
namespace {

using checkpoint::SavingJob;

TEST_P(StoreTest, ACheckpointExistsFromItsCommitToItsRemoval) {
  SavingJob job(files(), other(), root());
  const v1::CheckpointManifest manifest = job.Stage(1, 10);
  EXPECT_THAT(job.Listed(), IsEmpty());

  EXPECT_THAT(job.CommitAs(1, manifest), IsOk());
  EXPECT_THAT(job.CommitAs(1, manifest), IsOk());
  job.Save(1, 9);
  EXPECT_THAT(job.Listed(), ElementsAre("9: attempt 1", "10: attempt 1"));

  EXPECT_THAT(checkpoint::Remove(other(), checkpoint::DirectoryOf(root(), 9)), IsOk());
  EXPECT_THAT(checkpoint::Remove(other(), checkpoint::DirectoryOf(root(), 9)), IsOk());
  EXPECT_THAT(job.Listed(), ElementsAre("10: attempt 1"));
  EXPECT_THAT(Names("checkpoints"), ElementsAre("step-000000010"));
}

TEST_P(StoreTest, ACheckpointThatLacksAFileIsNotCommitted) {
  SavingJob job(files(), other(), root());
  v1::CheckpointManifest manifest = job.Stage(1, 10);
  manifest.mutable_files(1)->set_name("unwritten");

  EXPECT_THAT(job.CommitAs(1, manifest), FailsWith(absl::StatusCode::kDataLoss, "unwritten"));

  EXPECT_THAT(job.Listed(), IsEmpty());
  job.Sweep(1, 10);
  EXPECT_THAT(Names("checkpoints"), IsEmpty());
}

TEST_P(StoreTest, ADamagedCheckpointIsSetAsideAndSavedAgain) {
  SavingJob job(files(), other(), root());
  for (const int64_t step : {1, 2, 3}) job.Save(1, step);
  ASSERT_THAT(WriteFile(files(), job.FileOf(1), "attempt ?"), IsOk());
  ASSERT_THAT(files().RemoveAll(job.FileOf(2)), IsOk());
  Put("checkpoints/step-000000003/manifest.json", "{}");
  EXPECT_THAT(job.Listed(), ElementsAre("1: damaged", "2: damaged", "3: damaged"));

  for (const int64_t step : {1, 2, 3}) {
    EXPECT_THAT(checkpoint::SetAside(other(), checkpoint::DirectoryOf(root(), step)), IsOk());
  }
  job.Sweep(1, 3);
  job.Save(2, 3);

  EXPECT_THAT(job.Listed(), ElementsAre("3: attempt 2"));
  EXPECT_EQ(Get("checkpoints/step-000000003.damaged/manifest.json"), "{}");
  EXPECT_THAT(Names("checkpoints"), ElementsAre("step-000000001.damaged", "step-000000002.damaged",
                                                "step-000000003", "step-000000003.damaged"));
}

TEST_P(StoreTest, AStaleAttemptThatWritesLateChangesNoCheckpoint) {
  SavingJob job(files(), other(), root());
  job.Save(2, 10);
  const v1::CheckpointManifest pending = job.Stage(2, 30);

  const v1::CheckpointManifest late = job.Stage(1, 10);
  job.Stage(1, 20);
  EXPECT_THAT(job.CommitAs(1, late), IsOk());
  EXPECT_THAT(job.Listed(), ElementsAre("10: attempt 2"));

  job.Sweep(1, 20);
  EXPECT_FALSE(job.IsStaged(1, 10));
  EXPECT_FALSE(job.IsStaged(1, 20));
  job.Stage(1, 30);
  EXPECT_THAT(job.CommitAs(2, pending), IsOk());
  EXPECT_THAT(job.Listed(), ElementsAre("10: attempt 2", "30: attempt 2"));
}

}  // namespace
}  // namespace gradmesh

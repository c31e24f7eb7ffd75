#include "coordinator/coordinator.h"

#include <sqlite3.h>

#include "absl/strings/str_split.h"
#include "common/system/process/scratch_directory.h"
#include "tests/unit/coordinator/reports.h"

namespace gradmesh::coordinator {
namespace {

class CoordinatorTest : public testing::Test {
 protected:
  std::string Path(std::string_view name) const { return JoinPath(scratch_->path(), name); }

  absl::StatusOr<std::unique_ptr<Coordinator>> Open() const {
    return Coordinator::Open(files_, {.storage = scratch_->path(), .database = Path("db")});
  }

  void Tell(Coordinator& coordinator, v1::WorkerReport report) const {
    v1::WorkerInfo::Storage& storage = *report.mutable_worker()->mutable_storage();
    storage.set_path(scratch_->path());
    storage.set_token(ReadFile(files_, Path("storage.id"), 100).value());
    CHECK_OK(coordinator.gateway().Report(std::move(report)));
    coordinator.engine().Flush();
  }

  std::unique_ptr<Coordinator> OpenWithRunningJob() const {
    auto coordinator = Open().value();
    Tell(*coordinator, Heartbeat("a"));
    v1::SubmitJobRequest request;
    *request.mutable_spec() = SmallJob({{"recovery.max_retries", "0"}});
    CHECK_OK(coordinator->submitter().Submit({}, request));
    coordinator->engine().Flush();
    Tell(*coordinator, PreparedBy(Heartbeat("a"), 1));
    return coordinator;
  }

  static v1::WorkerReport Steps(int first, int last) {
    v1::WorkerReport report = Heartbeat("a");
    v1::AttemptReport& attempt = AddAttempt(report, 1, 2);
    attempt.set_first_record(first - 1);
    for (int step = first; step <= last; ++step) {
      attempt.add_records()->mutable_step()->set_step(step);
    }
    return report;
  }

  FileSystem& files_ = LocalFileSystem();
  const std::unique_ptr<ScratchDirectory> scratch_ = ScratchDirectory::Create().value();
};

TEST_F(CoordinatorTest, EachStepHasOneLineDespiteRepeatsAndATornLine) {
  auto coordinator = OpenWithRunningJob();
  Tell(*coordinator, Steps(1, 2));
  Tell(*coordinator, Steps(1, 3));
  coordinator.reset();
  ASSERT_THAT(AppendToFile(files_, Path("jobs/1/metrics.jsonl"), R"({"step": 4, "ep)"), IsOk());
  Tell(*Open().value(), Steps(3, 5));

  const std::vector<std::string> lines = absl::StrSplit(
      ReadFile(files_, Path("jobs/1/metrics.jsonl"), 9999).value(), '\n', absl::SkipEmpty());
  ASSERT_EQ(lines.size(), 5);
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(lines[i],
              absl::StrCat(R"({"step": )", i + 1, R"(, "epoch": 0, "loss": 0, "seconds": 0})"));
  }
}

TEST_F(CoordinatorTest, AJobWhoseModelCannotBePublishedHasNotSucceeded) {
  const auto coordinator = OpenWithRunningJob();
  v1::WorkerReport report = Heartbeat("a");
  AddAttempt(report, 1, 2).add_outcomes()->mutable_trained();
  Tell(*coordinator, report);
  EXPECT_THAT(coordinator->reader().AwaitEnd({}, 1)->failure().message(),
              HasSubstr("cannot rename"));
}

TEST_F(CoordinatorTest, AJobThatResumesAnotherGetsItsGpuAlsoAfterARestart) {
  const auto with_gpu = [](const std::string& name) {
    v1::WorkerReport report = Heartbeat(name);
    v1::Gpu& gpu = *report.mutable_worker()->add_gpus();
    gpu.set_uuid(name);
    gpu.set_memory_bytes(80'000'000'000);
    return report;
  };
  v1::SubmitJobRequest request;
  *request.mutable_spec() = SmallJob();
  auto coordinator = Open().value();
  Tell(*coordinator, with_gpu("b"));
  ASSERT_THAT(coordinator->submitter().Submit({}, request), IsOk());
  coordinator->engine().Flush();
  Tell(*coordinator, PreparedBy(with_gpu("b"), 1));
  const auto cancel = [](StateMachine& machine) { return machine.Cancel(1); };
  ASSERT_THAT(coordinator->control().Change({}, 1, cancel), IsOk());
  coordinator->engine().Flush();
  coordinator.reset();

  coordinator = Open().value();
  // A job with no past takes the first of these.
  for (const char* name : {"a", "b"}) Tell(*coordinator, with_gpu(name));
  request.set_resume_job(1);
  ASSERT_THAT(coordinator->submitter().Submit({}, request), IsOk());
  coordinator->engine().Flush();
  Tell(*coordinator, PreparedBy(with_gpu("a"), 2));
  const v1::Job job = coordinator->reader().AwaitEnd({}, 2).value();
  EXPECT_EQ(job.state(), v1::Job::RUNNING);
  EXPECT_THAT(job.workers(), ElementsAre("b"));
}

TEST(SharingTest, AccessIsLostAtOnceAndGainedOnlyOnceItIsStored) {
  StateMachine machine({});
  v1::JobRecord record;
  record.mutable_job()->set_id(1);
  record.mutable_job()->set_state(v1::Job::PAUSED);
  for (const char* name : {"ann", "bob"}) record.mutable_job()->add_shared_with(name);
  machine.Admit(record);
  JobTable::Accounts accounts;
  for (const char* name : {"bob", "eve"}) *accounts.Add() = name;

  ASSERT_THAT(machine.Share(1, accounts), IsOk());
  EXPECT_THAT(machine.TakeEffects().saves, ElementsAre(1));
  EXPECT_THAT(machine.Describe(1).shared_with(), ElementsAre("bob"));
  // The caller gives up while the write hangs, and the write succeeds later.
  machine.WithdrawShare(1);
  machine.Saved(absl::OkStatus());
  EXPECT_THAT(machine.Describe(1).shared_with(), ElementsAre("bob"));
  EXPECT_THAT(machine.TakeEffects().saves, ElementsAre(1));
  EXPECT_THAT(machine.jobs().Snapshot(1).record.job().shared_with(), ElementsAre("bob"));

  ASSERT_THAT(machine.Share(1, accounts), IsOk());
  machine.Saved(absl::OkStatus());
  EXPECT_THAT(machine.Describe(1).shared_with(), ElementsAre("bob"));
  EXPECT_THAT(machine.TakeEffects().saves, ElementsAre(1));
  machine.Saved(absl::OkStatus());
  EXPECT_THAT(machine.Describe(1).shared_with(), ElementsAre("bob", "eve"));
}

TEST_F(CoordinatorTest, TwoCoordinatorsCannotShareADatabase) {
  const auto first = Open();
  ASSERT_THAT(first, IsOk());
  EXPECT_THAT(Open().status().message(), HasSubstr("another coordinator"));
}

TEST_F(CoordinatorTest, RefusesADatabaseOfALaterRelease) {
  sqlite3* database = nullptr;
  sqlite3_open(Path("db").c_str(), &database);
  ASSERT_EQ(sqlite3_exec(database, "PRAGMA user_version = 99", nullptr, nullptr, nullptr),
            SQLITE_OK);
  sqlite3_close(database);
  EXPECT_THAT(Open().status().message(), HasSubstr("database has version 99"));
}

}  // namespace
}  // namespace gradmesh::coordinator

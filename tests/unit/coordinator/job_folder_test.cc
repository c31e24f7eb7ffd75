#include "coordinator/persistence/job_folder.h"

#include "common/base/status.h"
#include "common/storage/mount_guard.h"
#include "common/system/process/scratch_directory.h"
#include "tests/unit/status_matchers.h"

namespace gradmesh::coordinator {
namespace {

TEST(JobFolderInAnOutage, LogsARefusalInFullUnlessTheFolderHasARun) {
  for (const bool has_run : {false, true}) {
    const auto scratch = ScratchDirectory::Create().value();
    const auto path = [&](std::string_view name) { return JoinPath(scratch->path(), name); };
    const auto files = GuardMounts(LocalFileSystem(), {{path("marker"), "mounted"}});
    if (has_run) {
      ASSERT_THAT(WriteFile(LocalFileSystem(), path(job_files::kMetrics), ""), IsOk());
    }
    v1::Job job;
    job.set_reason("line 3 has a secret");
    job.mutable_failure()->set_bad_input(true);
    JobFolder folder(*files, scratch->path());

    EXPECT_TRUE(IsOutage(folder.AddHistory(job, absl::Now(), "failed: " + job.reason())));
    ASSERT_THAT(WriteFile(LocalFileSystem(), path("marker"), "mounted"), IsOk());
    ASSERT_THAT(folder.Finalize(job), IsOk());

    EXPECT_THAT(ReadFile(*files, path(job_files::kHistory), 1000).value(),
                testing::EndsWith(has_run ? "Z failed: this job cannot resume the run\n"
                                          : "Z failed: line 3 has a secret\n"));
    EXPECT_EQ(files->Exists(path(job_files::kStatus)).value(), !has_run);
  }
}

}  // namespace
}  // namespace gradmesh::coordinator

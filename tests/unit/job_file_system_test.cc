#include "common/job/job_file_system.h"

#include "common/storage/forwarding_file_system.h"
#include "coordinator/auth/permissions.h"
#include "tests/unit/status_matchers.h"

namespace gradmesh {
namespace {

using testing::ElementsAre;

// Tells which calls a job's view lets through.
class ReachedStore final : public ForwardingFileSystem {
 public:
  absl::StatusOr<std::vector<std::string>> Glob(const std::string& /*pattern*/) override {
    return std::vector<std::string>{"s3://lake/data/a.csv", "s3://lake/data/storage/a.csv"};
  }

 private:
  absl::Status Forward(std::span<const std::string> /*paths*/, Access /*access*/,
                       Call /*call*/) override {
    return absl::UnimplementedError("reached");
  }
};

class UrlRoots : public testing::Test {
 protected:
  std::unique_ptr<FileSystem> ViewWith(std::vector<std::string> roots) {
    coordinator::FileRules rules;
    rules.confines = true;
    rules.roots = std::move(roots);
    rules.hidden = {"s3://lake/data/storage"};
    v1::FileAccess access = coordinator::AccessOf(rules, "ann");
    access.add_writable("s3://lake/data/storage/jobs/1");
    return JobFileSystem(store_, access);
  }

  static auto IsReached() { return FailsWith(absl::StatusCode::kUnimplemented, "reached"); }
  static auto IsRefused() { return FailsWith(absl::StatusCode::kPermissionDenied, "outside"); }

  ReachedStore store_;
};

TEST_F(UrlRoots, AJobReadsOnlyInItsRoots) {
  const auto files =
      ViewWith({"s3://lake/data", "s3://homes", "s3://homes/{user}", "s3://own-{user}", "/"});
  for (const char* url : {"s3://lake/data/a.csv", "s3://lake/data//x/../a.csv", "s3://homes/ann/a",
                          "s3://own-ann/a", "s3://lake/data/storage/jobs/1/a"}) {
    EXPECT_THAT(files->Open(url), IsReached()) << url;
  }
  for (const char* url :
       {"s3://lake/data-2/a.csv", "s3://lake-2/data/a.csv", "s3://lake", "s3://lake/data/../a.csv",
        "s3://lake/data/../../other/a", "s3://lake/data/../../../../etc/passwd",
        "s3://lake/data/storage/a", "s3://lake/data//storage/a", "s3://lake/data/./storage/a",
        "s3://lake/data/storage/jobs/10/a", "s3://homes/bob/a", "s3://homes/anna/a",
        "s3://homes/ann/../bob/a", "s3://own-bob/a", "s3://own-anna/a"}) {
    EXPECT_THAT(files->Open(url), IsRefused()) << url;
    EXPECT_THAT(files->List(url), IsRefused()) << url;
    EXPECT_FALSE(files->Exists(url).value()) << url;
  }
}

TEST_F(UrlRoots, AJobWritesOnlyInItsOwnFolder) {
  const auto files = ViewWith({"s3://lake/data"});
  const std::string own = "s3://lake/data/storage/jobs/1/a";
  EXPECT_THAT(files->Create(own, 0), IsReached());
  for (const char* url : {"s3://lake/data/a.csv", "s3://lake/data/storage/jobs/10/a",
                          "s3://lake/data/storage/jobs/1/../2/a"}) {
    EXPECT_THAT(files->Create(url, 0), IsRefused()) << url;
    EXPECT_THAT(files->RemoveAll(url), IsRefused()) << url;
    EXPECT_THAT(files->RemoveDrafts({own, url}), IsRefused()) << url;
    EXPECT_THAT(files->Move(own, url), IsRefused()) << url;
    EXPECT_THAT(files->Move(url, own), IsRefused()) << url;
  }
}

TEST_F(UrlRoots, AGlobFindsNothingOutsideTheRoots) {
  const auto files = ViewWith({"s3://lake/data"});
  EXPECT_THAT(files->Glob("s3://lake/data/*").value(), ElementsAre("s3://lake/data/a.csv"));
  for (const char* pattern : {"s3://lake/data*/a.csv", "s3://lake/*/a.csv", "s3://other/*",
                              "s3://lake/data/*/../../*", "s3://lake/data/storage/*"}) {
    EXPECT_THAT(files->Glob(pattern), IsRefused()) << pattern;
  }
}

TEST(UploadedFolders, AreListedAndMatchedAsOnTheClientsHost) {
  ReachedStore store;
  v1::FileAccess access;
  for (const char* path : {"/data/day=1/a.csv", "/data/day=1/b.csv", "/data/day=2/x/a.csv"}) {
    (*access.mutable_uploads())[path] = "s3://lake/uploads/ann/0";
  }
  const auto files = JobFileSystem(store, access);
  EXPECT_THAT(files->Glob("/data/day=*").value(), ElementsAre("/data/day=1", "/data/day=2"));
  EXPECT_THAT(files->Glob("/data/*/a.csv").value(), ElementsAre("/data/day=1/a.csv"));
  EXPECT_THAT(files->List("/data/day=2/").value(), ElementsAre("x"));
  EXPECT_THAT(files->List("/data/day=1/a.csv"), FailsWith(absl::StatusCode::kNotFound, "a file"));
}

}  // namespace
}  // namespace gradmesh

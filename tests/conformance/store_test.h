// The fixture of the storage suite, which runs each test on each kind of store.
//
// tests/system/storage/test_conformance.py starts a real S3 server, and names it in these
// variables:
//   GRADMESH_TEST_BUCKET    the URL of an empty folder
//   GRADMESH_TEST_UPLOADS   the folder on the server's disk that has its unfinished uploads
//   GRADMESH_TEST_OUTAGE    a path; the store cannot be reached while a file is there

#ifndef GRADMESH_TESTS_CONFORMANCE_STORE_TEST_H_
#define GRADMESH_TESTS_CONFORMANCE_STORE_TEST_H_

#include <string>
#include <vector>

#include "common/storage/file_system.h"
#include "tests/doubles/nfs_client.h"
#include "tests/unit/status_matchers.h"

namespace gradmesh {

using testing::ElementsAre;
using testing::IsEmpty;

// The parameter is "Local", "Nfs" or "S3".
class StoreTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;

  // These are two hosts' views of the store.
  FileSystem& files() { return GetParam() == "Nfs" ? first_client_ : AnyFileSystem(); }
  FileSystem& other() { return GetParam() == "Nfs" ? second_client_ : AnyFileSystem(); }

  // Each test has a folder of its own in the store, and another on the local disk.
  const std::string& root() const { return root_; }
  const std::string& scratch() const { return scratch_; }
  std::string At(std::string_view name) const { return JoinPath(root_, name); }

  void Put(std::string_view name, std::string_view contents) {
    EXPECT_THAT(WriteFile(files(), At(name), contents), IsOk());
  }
  // These two read through the other host. The first returns an error as its text.
  std::string Get(std::string_view name);
  std::vector<std::string> Names(std::string_view folder = "");

  // Counts the unfinished files that take space in the store, without asking the code under test.
  int Drafts() const;

 private:
  doubles::NfsClient first_client_{LocalFileSystem()};
  doubles::NfsClient second_client_{LocalFileSystem()};
  std::string root_;
  std::string scratch_;
  int earlier_drafts_ = 0;
};

// Returns bytes that depend on their position, so that a part in the wrong place shows.
std::string Noise(int64_t size, uint64_t seed = 0);

// Waits for something that happens in the background, and returns whether it has.
bool Eventually(absl::FunctionRef<bool()> condition);

}  // namespace gradmesh

#endif  // GRADMESH_TESTS_CONFORMANCE_STORE_TEST_H_

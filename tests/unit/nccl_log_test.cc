#include "worker/comm/nccl_log.h"

#include <cstdlib>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "common/storage/file_system.h"
#include "common/system/process/scratch_directory.h"
#include "gmock/gmock.h"

namespace gradmesh::comm {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class NcclLogTest : public testing::Test {
 protected:
  void SetUp() override { TearDown(); }
  void TearDown() override {
    for (const char* name : {"NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_DEBUG_FILE"}) unsetenv(name);
  }

  static void Append(const std::string& path, std::string_view text) {
    std::ofstream(path, std::ios::app) << text;
  }

  static constexpr std::string_view kOverSockets =
      "a:7:7 [0] NCCL INFO Channel 00/0 : 1[1] -> 2[0] [send] via NET/Socket/0\n";
  static constexpr std::string_view kWarning =
      "[2026-01-01 10:00:00] a:7:9 [0] transport/net_ib.cc:2453 NCCL WARN NET/IB: error 12\n";

  const std::unique_ptr<ScratchDirectory> scratch_ = ScratchDirectory::Create().value();
  const std::string path_ = JoinPath(scratch_->path(), "100%p.log");
  const std::string output_ = JoinPath(scratch_->path(), "rank.log");
  std::ostringstream warnings_;
  NcclLog log_;
};

TEST_F(NcclLogTest, NamesEachTransportOnce) {
  log_.Start(path_, output_, warnings_);
  EXPECT_THAT(log_.Transports(), IsEmpty());
  for (const std::string_view line : {
           "Channel 00/04 : 0 1 2 3",
           "NET/Socket : Using [0]eth0:10.0.0.1<0>",
           "GPU 0 / HCA 1 connected via C2C link",
           "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read",
           "Channel 01/1 : 0[0] -> 3[3] via P2P/indirect/1[1]",
           "Channel 00 : 0[0] -> 2[2] via SHM/direct/direct",
           "Channel 00/0 : 7[3] -> 0[0] [receive] via NET/IB/1",
           "Channel 02/1 : 0[0] -> 5[1] [send] via NET/AWS Libfabric/2(1)/GDRDMA(PCI)/Shared",
           "CollNet 00/0 : 0 [send] via COLLNET/SHARP/0",
       }) {
    Append(path_, absl::StrCat("a:7:7 [0] NCCL INFO ", line, "\n"));
  }
  EXPECT_THAT(log_.Transports(),
              ElementsAre("COLLNET/SHARP", "NET/AWS Libfabric/GDRDMA", "NET/IB", "P2P", "SHM"));
}

TEST_F(NcclLogTest, WaitsForTheEndOfALine) {
  log_.Start(path_, output_, warnings_);
  const size_t cut = kOverSockets.find("ket/0");
  Append(path_, kOverSockets.substr(0, cut));
  EXPECT_THAT(log_.Transports(), IsEmpty());
  Append(path_, kOverSockets.substr(cut));
  EXPECT_THAT(log_.Transports(), ElementsAre("NET/Socket"));
}

TEST_F(NcclLogTest, AsksForLittleAndCopiesEachWarningOnce) {
  setenv("NCCL_DEBUG", "WARN", /*replace=*/1);
  setenv("NCCL_DEBUG_SUBSYS", "ALL", /*replace=*/1);
  log_.Start(path_, output_, warnings_);
  EXPECT_STREQ(std::getenv("NCCL_DEBUG"), "INFO");
  EXPECT_STREQ(std::getenv("NCCL_DEBUG_SUBSYS"), "INIT,ENV");
  EXPECT_EQ(std::getenv("NCCL_DEBUG_FILE"), JoinPath(scratch_->path(), "100%%p.log"));
  Append(path_, absl::StrCat(kOverSockets, "\n", kWarning));
  log_.CatchUp();
  log_.CatchUp();
  EXPECT_EQ(warnings_.str(), kWarning);
}

TEST_F(NcclLogTest, CopiesTheWarningOfARankThatHangs) {
  struct Listener : std::stringbuf {
    int sync() override {
      flushed.Notify();
      return 0;
    }
    absl::Notification flushed;
  } listener;
  std::ostream warnings(&listener);
  NcclLog log;
  log.Start(path_, output_, warnings);
  Append(path_, kWarning);
  ASSERT_TRUE(listener.flushed.WaitForNotificationWithTimeout(absl::Minutes(1)));
  EXPECT_EQ(listener.str(), kWarning);
}

TEST_F(NcclLogTest, ReadsTheLogThatTheUserHasAskedForWhereItIs) {
  setenv("NCCL_DEBUG", "info", /*replace=*/1);
  log_.Start(path_, output_, warnings_);
  EXPECT_EQ(std::getenv("NCCL_DEBUG_SUBSYS"), nullptr);
  EXPECT_EQ(std::getenv("NCCL_DEBUG_FILE"), nullptr);
  Append(output_, absl::StrCat(kWarning, kOverSockets));
  EXPECT_THAT(log_.Transports(), ElementsAre("NET/Socket"));
  EXPECT_EQ(warnings_.str(), "");
}

TEST_F(NcclLogTest, LeavesTheUsersOwnFileAlone) {
  setenv("NCCL_DEBUG_FILE", "nccl.%h.%p", /*replace=*/1);
  log_.Start(path_, output_, warnings_);
  EXPECT_EQ(std::getenv("NCCL_DEBUG"), nullptr);
  EXPECT_STREQ(std::getenv("NCCL_DEBUG_FILE"), "nccl.%h.%p");
}

}  // namespace
}  // namespace gradmesh::comm

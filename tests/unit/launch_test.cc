#include "worker/daemon/launch.h"

#include "tests/unit/status_matchers.h"

namespace gradmesh::worker {
namespace {

v1::Daemon SomeDaemon() {
  v1::Daemon daemon;
  daemon.mutable_parameters()->insert(
      {{"ess_base_nspace", "prterun-alpha-7@0"},
       {"ess_base_vpid", "1"},
       {"ess_base_num_procs", "2"},
       {"prte_hnp_uri", "prterun-alpha-7@0.0;tcp://10.1.0.1:4321:24"}});
  return daemon;
}

TEST(Launch, OnlyKnownParametersOfKnownFormsReachADaemon) {
  v1::Assignment assignment;
  assignment.add_ranks(1);
  *assignment.mutable_daemon() = SomeDaemon();
  (*assignment.mutable_daemon()->mutable_parameters())["plm_ssh_agent"] = "/bin/other";
  EXPECT_EQ(CheckDaemon(assignment.daemon()).value().port, 4321);
  const Command command = Launcher{.mpirun = "/mpi/mpirun"}.DaemonFor(assignment, "eth0");
  EXPECT_EQ(command.arguments[0], "/mpi/prted");
  EXPECT_THAT(command.arguments, testing::Not(testing::Contains("/bin/other")));

  for (const char* value : {"--help", "a b", "$(true)", "a\n", ""}) {
    v1::Daemon daemon = SomeDaemon();
    (*daemon.mutable_parameters())["ess_base_nspace"] = value;
    EXPECT_THAT(CheckDaemon(daemon),
                FailsWith(absl::StatusCode::kFailedPrecondition, "ess_base_nspace"));
  }
}

}  // namespace

}  // namespace gradmesh::worker

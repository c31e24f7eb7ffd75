#ifndef GRADMESH_TESTS_UNIT_COORDINATOR_REPORTS_H_
#define GRADMESH_TESTS_UNIT_COORDINATOR_REPORTS_H_

#include "common/base/version.h"
#include "gradmesh/v1/cluster.pb.h"
#include "tests/unit/support.h"

// These functions build the reports that a worker would send.
namespace gradmesh {

inline v1::WorkerReport Heartbeat(const std::string& name, int slots = 1) {
  v1::WorkerReport report;
  report.mutable_worker()->set_id(name);
  report.mutable_worker()->set_name(name);
  report.mutable_worker()->set_version(kVersion);
  report.mutable_worker()->set_slots(slots);
  report.mutable_worker()->set_threads_per_slot(1);
  return report;
}

inline v1::AttemptReport& AddAttempt(v1::WorkerReport& report, int64_t job, int number) {
  v1::AttemptReport& attempt = *report.add_attempts();
  attempt.mutable_attempt()->set_job(job);
  attempt.mutable_attempt()->set_number(number);
  return attempt;
}

inline v1::WorkerReport PreparedBy(v1::WorkerReport report, int64_t job) {
  *AddAttempt(report, job, 1).add_outcomes()->mutable_prepared() = SmallData();
  return report;
}

}  // namespace gradmesh

#endif  // GRADMESH_TESTS_UNIT_COORDINATOR_REPORTS_H_

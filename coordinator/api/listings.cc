#include "coordinator/api/listings.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "coordinator/auth/permissions.h"

namespace gradmesh::coordinator {
namespace {

constexpr int kLargestPage = 1000;
constexpr std::string_view kTokenStart = "from:";

struct Page {
  // A page starts at a key and not at an index, so pages do not overlap while items come and go.
  std::string_view from;
  int size;
};

absl::Status BadToken() {
  return BadInput("page_token must be the next_page_token of an earlier answer");
}

template <typename Request>
absl::StatusOr<Page> PageOf(const Request& request) {
  Page page = {request.page_token(), request.page_size() > 0
                                         ? std::min(request.page_size(), kLargestPage)
                                         : kLargestPage};
  if (request.page_size() < 0) return BadInput("page_size must be at least 0");
  if (!page.from.empty() && !absl::ConsumePrefix(&page.from, kTokenStart)) return BadToken();
  return page;
}

// Labels match only for a caller who may read the job, or else a filter could guess them.
bool Matches(const v1::Job& job, v1::Job::State state, const v1::Account& caller,
             const v1::ListJobsRequest& request) {
  return (request.owner().empty() || request.owner() == job.owner()) &&
         (request.states().empty() || std::ranges::count(request.states(), state) > 0) &&
         std::ranges::all_of(request.labels(),
                             [&](const auto& wanted) {
                               const auto found = job.labels().find(wanted.first);
                               return found != job.labels().end() &&
                                      (wanted.second.empty() || wanted.second == found->second);
                             }) &&
         (request.labels().empty() || CheckMayRead(caller, job).ok());
}

// Copies a job without its spec, plan, estimate, layers and rank summaries. Those can take
// megabytes, and this runs under the Engine's lock for up to a thousand jobs, so they are not
// copied and cleared.
v1::Job Abridged(const v1::Job& job) {
  v1::Job listed;
  listed.set_id(job.id());
  listed.set_name(job.name());
  listed.set_state(job.state());
  listed.set_reason(job.reason());
  listed.set_directory(job.directory());
  listed.set_check_only(job.check_only());
  listed.set_restarts(job.restarts());
  listed.set_resumed_job(job.resumed_job());
  listed.set_owner(job.owner());
  listed.set_priority(job.priority());
  *listed.mutable_warnings() = job.warnings();
  *listed.mutable_workers() = job.workers();
  *listed.mutable_checkpoints() = job.checkpoints();
  *listed.mutable_model_files() = job.model_files();
  *listed.mutable_labels() = job.labels();
  *listed.mutable_shared_with() = job.shared_with();
  *listed.mutable_restarts_by_cause() = job.restarts_by_cause();
  *listed.mutable_submit_time() = job.submit_time();
  if (job.has_start_time()) *listed.mutable_start_time() = job.start_time();
  if (job.has_end_time()) *listed.mutable_end_time() = job.end_time();
  if (job.has_failure()) *listed.mutable_failure() = job.failure();
  *listed.mutable_progress() = job.progress();
  auto& evaluations = *listed.mutable_progress()->mutable_evaluations();
  if (!evaluations.empty()) evaluations.erase(evaluations.begin(), evaluations.end() - 1);
  return listed;
}

v1::Worker WorkerOf(const FreeCapacity& available) {
  const v1::WorkerInfo& info = *available.worker;
  v1::Worker worker;
  worker.set_name(info.name());
  worker.set_host(info.host());
  worker.set_slots(info.slots());
  worker.set_free_slots(available.free_slots);
  worker.set_threads_per_slot(info.threads_per_slot());
  *worker.mutable_gpus() = info.gpus();
  worker.set_free_gpus(static_cast<int>(available.free_gpus.size()));
  worker.set_why_no_gpus(info.why_no_gpus());
  worker.set_address(info.address());
  worker.set_why_unavailable(available.why_unavailable);
  worker.set_has_unusable_gpus(info.has_unusable_gpus());
  *worker.mutable_facts() = info.facts();
  worker.set_free_storage_bytes(info.storage().free_bytes());
  return worker;
}

}  // namespace

absl::StatusOr<v1::ListJobsResponse> PageOfJobs(const StateMachine& state,
                                                const v1::Account& caller,
                                                const v1::ListJobsRequest& request) {
  GM_ASSIGN_OR_RETURN(const Page page, PageOf(request));
  int64_t newest = INT64_MAX;
  if (!request.page_token().empty() && !absl::SimpleAtoi(page.from, &newest)) return BadToken();
  v1::ListJobsResponse response;
  const JobTable& jobs = state.jobs();
  for (auto next = std::make_reverse_iterator(jobs.records().upper_bound(newest));
       next != jobs.records().rend(); ++next) {
    const v1::Job& job = next->second.job();
    if (!Matches(job, jobs.ShownState(job), caller, request)) continue;
    if (response.jobs_size() == page.size) {
      response.set_next_page_token(absl::StrCat(kTokenStart, next->first));
      break;
    }
    v1::Job listed = Abridged(job);
    jobs.MatchStorage(listed);
    *response.add_jobs() = AsSeenBy(caller, std::move(listed));
  }
  return response;
}

absl::StatusOr<v1::ListWorkersResponse> PageOfWorkers(const StateMachine& state,
                                                      const v1::ListWorkersRequest& request) {
  GM_ASSIGN_OR_RETURN(const Page page, PageOf(request));
  v1::ListWorkersResponse response;
  for (const FreeCapacity& available : state.ledger().Capacity()) {
    // Workers may share a name, and no name has a control character.
    const std::string key = absl::StrCat(available.worker->name(), "\t", available.worker->id());
    if (key < page.from) continue;
    if (response.workers_size() == page.size) {
      response.set_next_page_token(absl::StrCat(kTokenStart, key));
      break;
    }
    *response.add_workers() = WorkerOf(available);
  }
  return response;
}

absl::StatusOr<v1::ListAccountsResponse> PageOfAccounts(const std::vector<v1::Account>& all,
                                                        const v1::ListAccountsRequest& request) {
  GM_ASSIGN_OR_RETURN(const Page page, PageOf(request));
  v1::ListAccountsResponse response;
  for (const v1::Account& account : all) {
    if (account.name() < page.from) continue;
    if (response.accounts_size() == page.size) {
      response.set_next_page_token(absl::StrCat(kTokenStart, account.name()));
      break;
    }
    *response.add_accounts() = account;
  }
  return response;
}

}  // namespace gradmesh::coordinator

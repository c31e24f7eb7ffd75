#include "coordinator/listings.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "coordinator/permissions.h"

namespace gradmesh::coordinator {
namespace {

constexpr int kLargestPage = 1000;
constexpr std::string_view kTokenStart = "from:";

struct Page {
  // The key of its first item, which keeps pages apart while items come and go.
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

bool Matches(const v1::Job& job, const v1::ListJobsRequest& request) {
  return (request.owner().empty() || request.owner() == job.owner()) &&
         (request.states().empty() || std::ranges::count(request.states(), job.state()) > 0) &&
         std::ranges::all_of(request.labels(), [&](const auto& wanted) {
           const auto found = job.labels().find(wanted.first);
           return found != job.labels().end() &&
                  (wanted.second.empty() || wanted.second == found->second);
         });
}

v1::Job Abridged(v1::Job job) {
  job.clear_spec();
  job.clear_plan();
  job.clear_ranks();
  job.clear_layers();
  job.clear_estimate();
  auto& evaluations = *job.mutable_progress()->mutable_evaluations();
  if (!evaluations.empty()) evaluations.erase(evaluations.begin(), evaluations.end() - 1);
  return job;
}

v1::Worker WorkerOf(const Vacancy& vacancy) {
  const v1::WorkerInfo& info = *vacancy.worker;
  v1::Worker worker;
  worker.set_name(info.name());
  worker.set_host(info.host());
  worker.set_slots(info.slots());
  worker.set_free_slots(vacancy.free_slots);
  worker.set_threads_per_slot(info.threads_per_slot());
  *worker.mutable_gpus() = info.gpus();
  worker.set_free_gpus(static_cast<int>(vacancy.free_gpus.size()));
  worker.set_why_no_gpus(info.why_no_gpus());
  worker.set_address(info.address());
  worker.set_why_unavailable(vacancy.why_unavailable);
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
  for (auto next = std::make_reverse_iterator(state.jobs().upper_bound(newest));
       next != state.jobs().rend(); ++next) {
    if (!Matches(next->second.job(), request)) continue;
    if (response.jobs_size() == page.size) {
      response.set_next_page_token(absl::StrCat(kTokenStart, next->first));
      break;
    }
    *response.add_jobs() = Abridged(AsSeenBy(caller, next->second.job()));
  }
  return response;
}

absl::StatusOr<v1::ListWorkersResponse> PageOfWorkers(const StateMachine& state,
                                                      const v1::ListWorkersRequest& request) {
  GM_ASSIGN_OR_RETURN(const Page page, PageOf(request));
  v1::ListWorkersResponse response;
  for (const Vacancy& vacancy : state.Vacancies()) {
    // Workers may share a name, and no name has a control character.
    const std::string key = absl::StrCat(vacancy.worker->name(), "\t", vacancy.worker->id());
    if (key < page.from) continue;
    if (response.workers_size() == page.size) {
      response.set_next_page_token(absl::StrCat(kTokenStart, key));
      break;
    }
    *response.add_workers() = WorkerOf(vacancy);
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

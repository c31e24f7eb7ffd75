#include "coordinator/auth/permissions.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "common/system/security/accounts.h"
#include "common/system/security/roots.h"

namespace gradmesh::coordinator {
namespace {

constexpr int kMostSharers = 1000;

bool MayChange(const v1::Account& caller, const v1::Job& job) {
  return IsAdmin(caller) || caller.name() == job.owner();
}

bool MayRead(const v1::Account& caller, const v1::Job& job) {
  return MayChange(caller, job) ||
         std::ranges::any_of(job.shared_with(), [&](const std::string& name) {
           return name == caller.name() || name == kEveryone;
         });
}

}  // namespace

absl::Status CheckMayRead(const v1::Account& caller, const v1::Job& job) {
  if (MayRead(caller, job)) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat("job ", job.id(), " belongs to ", job.owner(),
                                                  ", and is not shared with ", caller.name()));
}

absl::Status CheckMayChange(const v1::Account& caller, const v1::Job& job) {
  if (MayChange(caller, job)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("only ", job.owner(), " and administrators may change job ", job.id()));
}

absl::Status CheckEntitled(const v1::Account& owner, const v1::JobSpec& spec) {
  const v1::ResourceSpec& resources = spec.resources();
  if (!IsAdmin(owner) && resources.priority() > owner.max_priority()) {
    return AtField("resources.priority",
                   absl::PermissionDeniedError(absl::StrCat(
                       "the jobs of ", owner.name(), " may have at most ", owner.max_priority())));
  }
  const int fewest = resources.has_min_ranks() ? resources.min_ranks() : resources.ranks();
  if (owner.quota() == 0 || fewest <= owner.quota()) return absl::OkStatus();
  return AtField("resources.ranks",
                 absl::ResourceExhaustedError(
                     absl::StrCat("the job needs ", Counted(fewest, "slot"), ", and the quota of ",
                                  owner.name(), " is ", owner.quota())));
}

absl::Status CheckSharedWith(const google::protobuf::RepeatedPtrField<std::string>& accounts) {
  if (accounts.size() > kMostSharers) {
    return BadField("shared_with", "it may name at most ", kMostSharers, " accounts");
  }
  for (const std::string& name : accounts) {
    if (name != kEveryone) GM_RETURN_IF_ERROR(AtField("shared_with", CheckAccountName(name)));
  }
  return absl::OkStatus();
}

v1::Job AsSeenBy(const v1::Account& caller, v1::Job job) {
  if (MayRead(caller, job)) return job;
  v1::Job shown;
  shown.set_id(job.id());
  shown.set_owner(job.owner());
  shown.set_priority(job.priority());
  shown.set_state(job.state());
  // Reasons and warnings may quote the job's data.
  shown.set_reason(absl::StrCat("details are hidden, because this job belongs to ", job.owner(),
                                " and is not shared with you"));
  *shown.mutable_workers() = job.workers();
  *shown.mutable_submit_time() = job.submit_time();
  if (job.has_start_time()) *shown.mutable_start_time() = job.start_time();
  if (job.has_end_time()) *shown.mutable_end_time() = job.end_time();
  if (job.progress().has_last_step()) {
    shown.mutable_progress()->set_total_steps(job.progress().total_steps());
    shown.mutable_progress()->mutable_last_step()->set_step(job.progress().last_step().step());
  }
  return shown;
}

v1::FileAccess AccessOf(const FileRules& rules, const std::string& owner) {
  v1::FileAccess access;
  access.mutable_markers()->insert(rules.markers.begin(), rules.markers.end());
  if (!rules.confines) return access;
  access.set_is_confined(true);
  access.mutable_hidden()->Assign(rules.hidden.begin(), rules.hidden.end());
  for (const std::string& root : rules.roots) {
    access.add_readable(absl::StrReplaceAll(root, {{kOwnerInRoot, owner}}));
    // Other users' folders or buckets lie beside this one, and perhaps inside a wider root.
    if (const size_t place = root.find(kOwnerInRoot); place != std::string::npos) {
      access.add_hidden(root.substr(0, root.rfind('/', place) + 1));
    }
  }
  return access;
}

}  // namespace gradmesh::coordinator

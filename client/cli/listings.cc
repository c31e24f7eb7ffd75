#include "client/cli/listings.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/progress.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "common/mesh/layout.h"

namespace gradmesh::cli {
namespace {

using Rows = std::vector<std::vector<std::string>>;

size_t Characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string FormatTime(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromUnixSeconds(time.seconds()),
                          absl::LocalTimeZone());
}

}  // namespace

std::string FormatTable(const Rows& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], Characters(Printable(row[i])));
  }
  std::string table;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Printable(row[i]);
      absl::StrAppend(&line, cell, std::string(widths[i] - Characters(cell) + 2, ' '));
    }
    absl::StrAppend(&table, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return table;
}

std::string FormatJob(const v1::Job& job) {
  Rows rows = {{"job", absl::StrCat(job.id(), " (", job.name(), ")")},
               {"state", absl::StrCat(StateName(job.state()), ": ", job.reason())},
               {"submitted", FormatTime(job.submit_time())}};
  if (job.has_end_time()) rows.push_back({"ended", FormatTime(job.end_time())});
  rows.push_back({"folder", job.directory()});
  for (const std::string& warning : job.warnings()) rows.push_back({"warning", warning});
  if (job.progress().has_last_step()) rows.push_back({"progress", FormatProgress(job.progress())});
  if (!job.progress().evaluations().empty()) {
    rows.push_back({"evaluation", FormatEvaluation(*job.progress().evaluations().rbegin())});
  }
  if (!job.has_plan()) return FormatTable(rows);

  rows.push_back({"mesh", FormatMesh(job.plan().mesh())});
  rows.push_back({"workers", absl::StrJoin(job.workers(), ", ")});
  rows.push_back({"rows", absl::StrJoin(job.plan().batch_rows(), " + ") + " a step"});
  Rows variables = {{"VARIABLE", "LAYOUT", "USE", "REASON"}};
  for (const v1::VariablePlan& layout : job.plan().variables()) {
    variables.push_back({layout.name(), FormatLayout(layout),
                         absl::AsciiStrToLower(v1::VariablePlan::Use_Name(layout.use())),
                         layout.reason()});
  }
  return absl::StrCat(FormatTable(rows), "\n", FormatTable(variables));
}

std::string FormatJobs(const v1::ListJobsResponse& list) {
  Rows rows = {{"ID", "NAME", "STATE", "STEP", "SUBMITTED"}};
  for (const v1::Job& job : list.jobs()) {
    const v1::Progress& progress = job.progress();
    rows.push_back({absl::StrCat(job.id()), job.name(), StateName(job.state()),
                    progress.total_steps() == 0
                        ? "-"
                        : absl::StrCat(progress.last_step().step(), "/", progress.total_steps()),
                    FormatTime(job.submit_time())});
  }
  return FormatTable(rows);
}

std::string FormatWorkers(const v1::ListWorkersResponse& list) {
  Rows rows = {{"NAME", "HOST", "SLOTS", "FREE", "THREADS A SLOT"}};
  for (const v1::Worker& worker : list.workers()) {
    rows.push_back({worker.name(), worker.host(), absl::StrCat(worker.slots()),
                    absl::StrCat(worker.free_slots()), absl::StrCat(worker.threads_per_slot())});
  }
  return FormatTable(rows);
}

}  // namespace gradmesh::cli

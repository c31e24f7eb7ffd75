#include "worker/comm/nccl_log.h"

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace gradmesh::comm {
namespace {

constexpr absl::Duration kBetweenReads = absl::Seconds(1);

bool UserHasAskedForInfo() {
  const char* const level = std::getenv("NCCL_DEBUG");
  return level != nullptr &&
         (absl::EqualsIgnoreCase(level, "INFO") || absl::EqualsIgnoreCase(level, "ABORT") ||
          absl::EqualsIgnoreCase(level, "TRACE"));
}

// A connection's line ends in words such as "via P2P/CUMEM/read" or "via NET/IB/0/GDRDMA".
std::optional<std::string> TransportIn(std::string_view line) {
  constexpr std::string_view kVia = " via ";
  const size_t via = line.find(kVia);
  if (via == std::string_view::npos || (!absl::StrContains(line, "NCCL INFO Channel ") &&
                                        !absl::StrContains(line, "NCCL INFO CollNet "))) {
    return std::nullopt;
  }
  const std::string_view way = line.substr(via + kVia.size());
  const std::vector<std::string_view> parts = absl::StrSplit(way, '/');
  if (parts.size() == 1 || !parts[0].ends_with("NET")) return std::string(parts[0]);
  return absl::StrCat(parts[0], "/", parts[1], absl::StrContains(way, "/GDRDMA") ? "/GDRDMA" : "");
}

}  // namespace

NcclLog& NcclLog::Get() {
  static auto* const log = new NcclLog;
  return *log;
}

NcclLog::~NcclLog() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

void NcclLog::Start(const std::string& path, const std::string& standard_output,
                    std::ostream& warnings) {
  if (std::getenv("NCCL_DEBUG_FILE") != nullptr) return;
  const absl::MutexLock lock(mutex_);
  if (UserHasAskedForInfo()) {
    path_ = standard_output;
  } else {
    path_ = path;
    warnings_ = &warnings;
    setenv("NCCL_DEBUG", "INFO", /*replace=*/1);
    // INIT and ENV log nothing for a collective. Warnings belong to every subsystem.
    setenv("NCCL_DEBUG_SUBSYS", "INIT,ENV", /*replace=*/1);
    setenv("NCCL_DEBUG_FILE", absl::StrReplaceAll(path, {{"%", "%%"}}).c_str(), /*replace=*/1);
  }
  follower_ = std::jthread(&NcclLog::Follow, this);
}

void NcclLog::CatchUp() {
  const absl::MutexLock lock(mutex_);
  ReadNewLines();
}

std::vector<std::string> NcclLog::Transports() {
  const absl::MutexLock lock(mutex_);
  ReadNewLines();
  return {transports_.begin(), transports_.end()};
}

void NcclLog::Follow() {
  const absl::MutexLock lock(mutex_);
  while (!mutex_.AwaitWithTimeout(absl::Condition(&stopping_), kBetweenReads)) ReadNewLines();
}

void NcclLog::ReadNewLines() {
  if (path_.empty()) return;
  // NCCL flushes each line of a file of its own, but not those of the standard output.
  if (warnings_ == nullptr) std::fflush(stdout);
  // NCCL makes the file when it logs its first line.
  if (!file_.is_open()) file_.open(path_);
  for (std::string part; std::getline(file_, part);) {
    unfinished_ += part;
    if (file_.eof()) break;
    const std::string line = std::exchange(unfinished_, {});
    if (std::optional<std::string> transport = TransportIn(line)) {
      transports_.insert(*std::move(transport));
    } else if (warnings_ != nullptr && absl::StrContains(line, " NCCL WARN ")) {
      *warnings_ << line + "\n" << std::flush;
    }
  }
  file_.clear();
}

}  // namespace gradmesh::comm

#include "tests/doubles/nccl/debug_log.h"

#include <cstdio>
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace gradmesh::doubles {
namespace {

std::string_view SettingOr(const char* name, const char* otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

void WriteLogLine(std::string_view line) {
  static FILE* const file = [] {
    const std::string path = absl::StrReplaceAll(SettingOr("NCCL_DEBUG_FILE", ""), {{"%%", "%"}});
    FILE* const opened = std::fopen(path.c_str(), "w");
    if (opened == nullptr) return stdout;
    setlinebuf(opened);
    return opened;
  }();
  std::fputs(absl::StrCat("double:1:1 [0] ", line, "\n").c_str(), file);
}

}  // namespace

void LogWarning(std::string_view text) {
  const std::string_view level = SettingOr("NCCL_DEBUG", "");
  if (level == "WARN" || level == "INFO") WriteLogLine(absl::StrCat("nccl.cc:1 NCCL WARN ", text));
}

void LogConnection(const Members& members) {
  const int next = (members.rank + 1) % static_cast<int>(members.hosts.size());
  if (next == members.rank || SettingOr("NCCL_DEBUG", "") != "INFO" ||
      !absl::StrContains(SettingOr("NCCL_DEBUG_SUBSYS", "INIT"), "INIT")) {
    return;
  }
  std::string_view way = "[send] via NET/Socket/0";
  if (members.hosts[next] == members.hosts[members.rank]) {
    if (SettingOr("NCCL_SHM_DISABLE", "0") == "0") way = "via SHM/direct/direct";
    if (SettingOr("NCCL_P2P_DISABLE", "0") == "0") way = "via P2P/CUMEM";
  }
  WriteLogLine(
      absl::StrCat("NCCL INFO Channel 00/0 : ", members.rank, "[0] -> ", next, "[0] ", way));
}

}  // namespace gradmesh::doubles

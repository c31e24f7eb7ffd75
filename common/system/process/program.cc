#include "common/system/process/program.h"

#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <sstream>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/storage/file_system.h"
#include "common/system/process/build_info.h"

// Only a build with the address sanitizer defines this function.
extern "C" [[gnu::weak]] void __lsan_do_leak_check();  // NOLINT(bugprone-reserved-identifier)

namespace gradmesh {
namespace {

constexpr int kBadInputStatus = 2;

constexpr char kConfig[] = "--config";

absl::Status TakeSetting(CLI::App& app, const CLI::ConfigItem& item,
                         const std::filesystem::path& folder) {
  CLI::Option* const option = app.get_option_no_throw("--" + item.fullname());
  if (option == nullptr) return BadInput("there is no such option; see --help");
  if (option->count() > 0 || !option->get_configurable()) return absl::OkStatus();
  const bool is_path = option->get_type_name().starts_with("PATH");
  try {
    for (const std::string& value : item.inputs) {
      const bool is_on_disk = is_path && CheckIsNoUrl(value).ok();
      option->add_result(is_on_disk ? (folder / value).string() : value);
    }
    option->run_callback();
  } catch (const CLI::Error& error) {
    return BadInput(error.what());
  }
  return absl::OkStatus();
}

absl::Status ReadConfig(CLI::App& app) {
  for (CLI::App* command : app.get_subcommands()) GM_RETURN_IF_ERROR(ReadConfig(*command));
  const CLI::Option* const option = app.get_option_no_throw(kConfig);
  if (option == nullptr) return absl::OkStatus();
  const std::string path =
      option->count() > 0 ? option->as<std::string>() : option->get_default_str();
  if (option->count() == 0 && !LocalFileSystem().Exists(path).value_or(false)) {
    return absl::OkStatus();
  }
  GM_ASSIGN_OR_RETURN(const std::string text,
                      AsBadInput(ReadFile(LocalFileSystem(), path, 1'000'000)));
  std::istringstream stream(text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0));
  try {
    for (const CLI::ConfigItem& item : CLI::ConfigTOML().from_config(stream)) {
      // A long key is not shown, in case the user has passed a token file by mistake.
      const bool is_key = item.fullname().size() < 32;
      GM_RETURN_IF_ERROR(
          Annotate(absl::StrCat(path, ": ", is_key ? Quoted(item.fullname()) : "a long key"),
                   TakeSetting(app, item, std::filesystem::absolute(path).parent_path())));
    }
  } catch (const std::exception& error) {
    return BadInput(path, ": this is not TOML: ", error.what());
  }
  return absl::OkStatus();
}

}  // namespace

void AddConfigOption(CLI::App& app, const std::string& fallback) {
  CLI::Option* const option =
      app.add_option(kConfig, "A TOML file with values for the options that are not given")
          ->type_name("PATH");
  if (!fallback.empty()) option->envname("GRADMESH_CONFIG")->default_str(fallback);
}

void AddEndpointOptions(CLI::App& app, EndpointFlags& flags) {
  app.add_option("--coordinator", flags.address,
                 "The address of the cluster's coordinator: HOST:PORT or unix:PATH")
      ->envname("GRADMESH_COORDINATOR")
      ->capture_default_str();
  app.add_option("--ca", flags.ca, "The cluster's CA certificate; turns TLS on")
      ->envname("GRADMESH_CA")
      ->type_name("PATH");
  const char* const token = std::getenv(kTokenVariable);
  app.add_option(
         "--token-file", flags.token_file,
         absl::StrCat("A file with the token; or set ", kTokenVariable, " to the token itself"))
      ->type_name("PATH")
      ->configurable(token == nullptr || *token == '\0');
}

void AddTlsOptions(CLI::App& app, TlsFiles& files) {
  app.add_option("--certificate", files.certificate,
                 "This server's certificate, in PEM; turns TLS on")
      ->type_name("PATH");
  app.add_option("--key", files.key, "The certificate's private key")->type_name("PATH");
}

void StartProgram(CLI::App& app, int argc, char** argv) {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  // If SIGCHLD were inherited as ignored, children would be reaped before we learn how they ended.
  std::signal(SIGCHLD, SIG_DFL);
  // Exceeding a limit on file sizes should fail like a full disk, and not kill the process.
  std::signal(SIGXFSZ, SIG_IGN);
  // A write to a closed pipe should fail too, so that a job can still save its checkpoint. Unlike
  // SIG_IGN, a handler does not pass on to the programs that this one starts.
  struct sigaction on_closed_pipe = {};
  on_closed_pipe.sa_handler = [](int /*signal*/) {};
  on_closed_pipe.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &on_closed_pipe, nullptr);
  app.set_version_flag("--version", absl::StrCat(app.get_name(), " ", kVersion, "\ncommit: ",
                                                 BuildCommit(), "\nback ends: ", BuildBackEnds()));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (app.exit(error) != 0) Exit(kBadInputStatus);
    EndProgram(app, absl::OkStatus());
  }
  if (const absl::Status status = ReadConfig(app); !status.ok()) EndProgram(app, status);
}

bool HasUnreadOutput() {
  pollfd output = {.fd = STDOUT_FILENO};
  return !std::cout.flush() && poll(&output, 1, 0) > 0 &&
         (output.revents & (POLLERR | POLLHUP)) != 0;
}

void EndProgram(const CLI::App& app, const absl::Status& status) {
  if (std::cout.flush() && status.ok()) Exit(EXIT_SUCCESS);
  // A reader such as `head` has all that it wants. Shells give SIGPIPE this same status.
  if (status.ok() && HasUnreadOutput()) Exit(128 + SIGPIPE);
  std::cerr << app.get_name() << ": "
            << (status.ok() ? "cannot write to standard output" : Printable(status.message()))
            << '\n';
  Exit(absl::IsInvalidArgument(status) ? kBadInputStatus : EXIT_FAILURE);
}

void Exit(int status) {
  std::fflush(nullptr);
  if (__lsan_do_leak_check != nullptr) __lsan_do_leak_check();
  _exit(status);  // Unlike _Exit, this lets the thread sanitizer make its last checks.
}

}  // namespace gradmesh

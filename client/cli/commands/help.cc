#include "client/cli/commands/help.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/text.h"

namespace gradmesh::cli {
namespace {

class HelpFormatter : public CLI::Formatter {
 public:
  HelpFormatter() {
    enable_footer_formatting(false);
    label("POSITIONALS", "ARGUMENTS");
    label("SUBCOMMAND", "COMMAND");
  }

  std::string make_subcommand(const CLI::App* command) const override {
    const std::string description = command->get_description();
    return absl::StrFormat("  %-12s %s\n", command->get_name(),
                           description.substr(0, description.find('\n')));
  }

  // The usage line already shows which positional arguments are optional or repeated.
  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_positional() ? "" : Formatter::make_option_opts(option);
  }
};

// Other tools' names for our commands, which no edit distance would find. They are only hints, and
// do not work as aliases.
constexpr std::pair<std::string_view, std::string_view> kOtherNames[] = {
    {"train fit finetune launch start", R"("run" (on this host) or "submit" (on a cluster))"},
    {"ls ps list queue", R"("jobs")"},
    {"infer inference generate", R"("predict")"},
    {"evaluate test", R"("eval")"},
    {"plan validate", R"("check")"},
    {"info show describe", R"("status")"},
    {"top monitor", R"("watch")"},
    {"kill stop", R"("cancel" or "pause")"},
    {"rm remove", R"("delete")"},
    {"nodes hosts", R"("workers")"},
    {"help", R"("--help")"},
    {"version", R"("--version")"},
};

std::string SuggestCommand(const CLI::App& app, std::string_view word) {
  for (const auto& [names, meant] : kOtherNames) {
    const std::vector<std::string_view> words = absl::StrSplit(names, ' ');
    if (std::ranges::count(words, word) > 0) return absl::StrCat("did you mean ", meant, "?");
  }
  std::vector<std::string> commands;
  // A command with no group is hidden from the help, and so from suggestions.
  const auto is_listed = [](const CLI::App* command) { return !command->get_group().empty(); };
  for (const CLI::App* command : app.get_subcommands(is_listed)) {
    commands.push_back(command->get_name());
  }
  return Suggest(word, std::move(commands));
}

}  // namespace

std::shared_ptr<CLI::FormatterBase> NewHelpFormatter() { return std::make_shared<HelpFormatter>(); }

std::string ExplainParseError(const CLI::App& app, std::string_view first_word,
                              const CLI::Error& error) {
  constexpr std::string_view kSeeList = "\nRun gradmesh --help for the list of commands.\n";
  const std::vector<CLI::App*> parsed = app.get_subcommands();
  if (!parsed.empty() && parsed[0]->get_name() == first_word) {
    // CLI11 starts some of its messages with the command's name.
    const std::string prefix = absl::StrCat(first_word, ": ");
    const std::string_view message = absl::StripPrefix(error.what(), prefix);
    return absl::StrCat("gradmesh ", first_word, ": ", Printable(message), "\nRun gradmesh ",
                        first_word, " --help for its arguments and an example.\n");
  }
  if (first_word.empty()) {
    return absl::StrCat("gradmesh: give a command; for a first try, run: gradmesh demo", kSeeList);
  }
  if (first_word.starts_with('-')) {
    return absl::StrCat("gradmesh: expected a command, but found the flag ", Quoted(first_word),
                        "; flags go after the command", kSeeList);
  }
  return absl::StrCat("gradmesh: there is no command ", Quoted(first_word), "; ",
                      SuggestCommand(app, first_word), kSeeList);
}

}  // namespace gradmesh::cli

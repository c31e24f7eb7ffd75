// Formatting for the messages that users read. Text that comes from a user's job or data goes
// through Printable or Quoted.

#ifndef GRADMESH_COMMON_BASE_TEXT_H_
#define GRADMESH_COMMON_BASE_TEXT_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gradmesh {

bool IsAscii(std::string_view text);
bool IsUtf8(std::string_view text);

// Escapes control characters and bytes that are not UTF-8, so that a user's text cannot steer a
// terminal or forge a line of a log.
std::string Printable(std::string_view text);

// Returns the Printable text in double quotes, cut short if it is long.
std::string Quoted(std::string_view text);

// Says which of `choices` may have been meant by `word`, and lists them, the nearest first if there
// are many: `did you mean "units"? The choices are: ...`.
std::string Suggest(std::string_view word, std::vector<std::string> choices);

// Formats a shape as "[3, 4]".
std::string FormatShape(std::span<const int64_t> shape);
// Formats a count as "1,234,567".
std::string FormatCount(int64_t count);
// Joins a count and a noun with a regular plural: "1 rank", "2 ranks".
std::string Counted(int64_t count, std::string_view noun);
// Formats a size in decimal units, as "1.5 GB".
std::string FormatBytes(double bytes);
// Returns the shortest text that reads back as the same number.
std::string FormatNumber(double number);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_TEXT_H_

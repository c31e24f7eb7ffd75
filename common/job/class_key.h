#ifndef GRADMESH_COMMON_JOB_CLASS_KEY_H_
#define GRADMESH_COMMON_JOB_CLASS_KEY_H_

#include <optional>
#include <string>
#include <string_view>

namespace gradmesh {

// What tells one class or category from another. "1", "+1" and "1.0" are one, and so are "100000"
// and "1e+05". But "01", or "1.1" and "1.10", may be codes that differ. No digit of a whole number
// is lost, however long it is.
std::string ClassKey(std::string_view word);

// The ClassKey, which lies in `word` or else in `storage`. Most words need no copy this way.
std::string_view ClassKey(std::string_view word, std::string& storage);

// The number that a class is called by, unless a double could confuse it with a neighbour.
std::optional<double> ClassValue(std::string_view word);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_CLASS_KEY_H_

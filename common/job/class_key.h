// Decides when two spellings in the data name the same class or category.

#ifndef GRADMESH_COMMON_JOB_CLASS_KEY_H_
#define GRADMESH_COMMON_JOB_CLASS_KEY_H_

#include <optional>
#include <string>
#include <string_view>

namespace gradmesh {

// Returns the canonical spelling of a word. "1", "+1" and "1.0" have the same key, and so have
// "100000" and "1e+05". But "01" and "1", or "1.1" and "1.10", may be different codes, and keep
// different keys. No digit of a whole number is lost, however long it is.
std::string ClassKey(std::string_view word);

// Returns the same key as a view into `word` or `storage`, which saves a copy for most words.
std::string_view ClassKey(std::string_view word, std::string& storage);

// Returns the number that a word spells, unless it is none or is too large for a double to tell
// from its neighbours.
std::optional<double> ClassValue(std::string_view word);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_CLASS_KEY_H_

#ifndef GRADMESH_COMMON_COMPILER_IR_VARIABLE_NAMES_H_
#define GRADMESH_COMMON_COMPILER_IR_VARIABLE_NAMES_H_

#include <map>
#include <string>
#include <vector>

#include "gradmesh/v1/program.pb.h"

// A variable can have several names, because parameters are tied or weights files name them
// differently. These functions list the names for each purpose.
namespace gradmesh {

// Returns the variable's own name, followed by its aliases.
inline std::vector<std::string> NamesOf(const v1::Variable& variable) {
  std::vector<std::string> names = {variable.name()};
  names.insert(names.end(), variable.aliases().begin(), variable.aliases().end());
  return names;
}

// Returns the names that a variable has in weights files and trained models. A constant has none,
// since the Program holds it.
inline std::vector<std::string> StoredNamesOf(const v1::Variable& variable) {
  return variable.contents().empty() ? NamesOf(variable) : std::vector<std::string>();
}

// Maps the name of each variable to the other names under which weights may hold it.
inline std::map<std::string, std::vector<std::string>> OtherNamesIn(const v1::Program& program) {
  std::map<std::string, std::vector<std::string>> all;
  for (const v1::Variable& variable : program.variables()) {
    std::vector<std::string>& names = all[variable.name()];
    names.assign(variable.aliases().begin(), variable.aliases().end());
    names.insert(names.end(), variable.load_names().begin(), variable.load_names().end());
  }
  return all;
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_IR_VARIABLE_NAMES_H_

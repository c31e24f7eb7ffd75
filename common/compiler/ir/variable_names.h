#ifndef GRADMESH_COMMON_COMPILER_IR_VARIABLE_NAMES_H_
#define GRADMESH_COMMON_COMPILER_IR_VARIABLE_NAMES_H_

#include <map>
#include <string>
#include <vector>

#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

inline std::vector<std::string> NamesOf(const v1::Variable& variable) {
  std::vector<std::string> names = {variable.name()};
  names.insert(names.end(), variable.aliases().begin(), variable.aliases().end());
  return names;
}

// Those that it has in weights files and models. A constant is in the Program instead.
inline std::vector<std::string> StoredNamesOf(const v1::Variable& variable) {
  return variable.contents().empty() ? NamesOf(variable) : std::vector<std::string>();
}

// By the name of each variable, the further names under which weights may hold it.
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

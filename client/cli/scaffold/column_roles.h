#ifndef GRADMESH_CLIENT_CLI_SCAFFOLD_COLUMN_ROLES_H_
#define GRADMESH_CLIENT_CLI_SCAFFOLD_COLUMN_ROLES_H_

#include <cstdint>
#include <set>
#include <string>

#include "gradmesh/v1/data.pb.h"

// Guesses from a survey what each column is good for.
namespace gradmesh::cli {

using SurveyedColumn = v1::DataSurvey::Column;

struct Role {
  enum Kind {
    kLeftOut,
    kNumber,
    kCategory,
    // Whole numbers that may be amounts or ids, and so are read both ways.
    kNumberAndCategory,
    kText,
    kCategories,
    kVector,
    kSeries,
    kSparse,
  };

  Kind kind;
  std::string reason;
};

Role RoleOf(const SurveyedColumn& column, int64_t rows);

// Whether it holds numbers, and at most a few signs for a missing one.
bool IsNumeric(const SurveyedColumn& column);

// How many different ones it has, beside those signs.
int64_t ValuesOf(const SurveyedColumn& column);

// Whether a label's values are classes, and not amounts: as `task` says, or else by a guess.
bool HoldsClasses(const SurveyedColumn& label, const std::string& task);

// The texts among numbers that `missing_values` must name.
std::set<std::string> MissingSigns(const v1::DataSurvey& survey, const std::string& task);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_SCAFFOLD_COLUMN_ROLES_H_

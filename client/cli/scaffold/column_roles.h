#ifndef GRADMESH_CLIENT_CLI_SCAFFOLD_COLUMN_ROLES_H_
#define GRADMESH_CLIENT_CLI_SCAFFOLD_COLUMN_ROLES_H_

#include <cstdint>
#include <set>
#include <string>

#include "gradmesh/v1/data.pb.h"

// Guesses which kind of feature each column of a data file should become, for `gradmesh new`. The
// guesses rest on a survey: the statistics of each column that gradmesh-prepare collects.
namespace gradmesh::cli {

using SurveyedColumn = v1::DataSurvey::Column;

// How a drafted job uses a column.
struct Role {
  enum Kind {
    kLeftOut,
    kNumber,
    kCategory,
    // The column has integers that may be quantities or ids, so the job reads it both ways.
    kNumberAndCategory,
    kText,
    kCategories,  // Each row has a list of categories.
    kVector,      // Each row has a list of numbers, all of one shape.
    kSeries,      // Each row has a list of numbers, of varying length.
    kSparse,
    kImage,
    kAudio,
  };

  Kind kind;
  std::string reason;  // The job file shows this as a comment.
};

Role RoleOf(const SurveyedColumn& column, int64_t rows);

// Returns whether the column holds only numbers and a few missing-value markers, such as "NA".
bool IsNumeric(const SurveyedColumn& column);

// Returns how many distinct values the column has, not counting a numeric column's markers.
int64_t DistinctValues(const SurveyedColumn& column);

// Returns whether predicting `label` is classification rather than regression. `task` decides if it
// is "classify" or "regress"; if it is empty, this guesses from the label's name and values.
bool HoldsClasses(const SurveyedColumn& label, const std::string& task);

// Returns the markers in numeric columns that the job must list in `data.missing_values`.
std::set<std::string> MissingMarkers(const v1::DataSurvey& survey, const std::string& task);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_SCAFFOLD_COLUMN_ROLES_H_

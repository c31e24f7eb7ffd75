#ifndef GRADMESH_COMMON_JOB_FEATURES_H_
#define GRADMESH_COMMON_JOB_FEATURES_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"

// The `data` of a job.
namespace gradmesh {

// The part of ResolveJob that follows the rules of its fields.
absl::Status ResolveData(v1::DataSpec& data);

// Sorted, unlike the map itself.
std::vector<std::string> FeatureNames(const v1::DataSpec& data);

// The columns of the data that a feature reads.
std::vector<std::string> ColumnsOf(const v1::Feature& feature);

// The feature that a mask or a shifted copy is made from; empty for the other kinds.
std::string SourceOf(const v1::Feature& feature);

// Whether it is a category, a label or text; and the options of any of these as those of text.
bool HasVocabulary(const v1::Feature& feature);
v1::Feature::Text WordOptions(const v1::Feature& feature);
void ClearVocabularyFile(v1::Feature& feature);

// The feature whose options shape the vocabulary of this one.
std::string VocabularyOwner(const v1::DataSpec& data, const std::string& name);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_FEATURES_H_

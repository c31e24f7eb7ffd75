// Validates the `data` section of a job, and answers questions about its features.

#ifndef GRADMESH_COMMON_JOB_FEATURES_H_
#define GRADMESH_COMMON_JOB_FEATURES_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Fills in and checks what depends on several fields. ApplyRules must have run on `data`;
// ResolveJob calls both.
absl::Status ResolveData(v1::DataSpec& data);

// Returns the names in sorted order, since a protobuf map has no stable one.
std::vector<std::string> FeatureNames(const v1::DataSpec& data);

// Returns the columns of the data that a feature reads.
std::vector<std::string> ColumnsOf(const v1::Feature& feature);

// Returns the feature that a `mask` or `shifted` feature is derived from, or an empty string for
// other kinds.
std::string SourceOf(const v1::Feature& feature);

// Returns whether the feature is a category, a label or text.
bool HasVocabulary(const v1::Feature& feature);
// Returns the options of a category, a label or text in the message of text, which has them all.
v1::Feature::Text WordOptions(const v1::Feature& feature);
void ClearVocabularyFile(v1::Feature& feature);

// Returns the feature whose options define this one's vocabulary: its `vocabulary_of`, or itself.
std::string VocabularyOwner(const v1::DataSpec& data, const std::string& name);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_FEATURES_H_

// Reads and writes the class names in the attachment config.json, from which Hugging Face
// transformers loads a model. A config.json with neither `model_type` nor `id2label` is not such a
// config, and is left alone.

#ifndef GRADMESH_COMMON_CHECKPOINT_MODEL_CONFIG_H_
#define GRADMESH_COMMON_CHECKPOINT_MODEL_CONFIG_H_

#include <string>
#include <vector>

#include "common/checkpoint/model_files.h"

namespace gradmesh::checkpoint {

// Returns the class names by class number, or nothing if there is no such config.
std::vector<std::string> ClassNamesInConfig(const Description& attachments);

// Sets `id2label` and `label2id` to the classes of the label that trains the config's head.
void NameClassesInConfig(const v1::JobSpec& spec, const v1::DataSummary& data,
                         const v1::Program& program, Description& attachments);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_MODEL_CONFIG_H_

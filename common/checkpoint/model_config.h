#ifndef GRADMESH_COMMON_CHECKPOINT_MODEL_CONFIG_H_
#define GRADMESH_COMMON_CHECKPOINT_MODEL_CONFIG_H_

#include <string>
#include <vector>

#include "common/checkpoint/model_files.h"

// The names of classes in the attachment config.json, from which transformers loads a model. A file
// of that name with neither `model_type` nor `id2label` is not such a config, and is left alone.
namespace gradmesh::checkpoint {

// By their numbers. There are none without such a config.
std::vector<std::string> ClassNamesInConfig(const Description& attachments);

// Sets `id2label` and `label2id` to the classes of the label that trains the config's head.
void NameClassesInConfig(const v1::JobSpec& spec, const v1::DataSummary& data,
                         const v1::Program& program, Description& attachments);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_MODEL_CONFIG_H_

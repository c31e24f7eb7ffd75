// Assigns class numbers to labels.

#ifndef GRADMESH_WORKER_DATA_FEATURES_CLASS_NUMBERS_H_
#define GRADMESH_WORKER_DATA_FEATURES_CLASS_NUMBERS_H_

#include <string>
#include <vector>

#include "worker/data/feature_uses.h"

namespace gradmesh::data {

// Takes the sorted labels of the training rows, and returns the name of each class by its number.
// Labels get the numbers that the model already has for them, so the result may also name classes
// that training lacks.
std::vector<std::string> NumberClasses(std::vector<std::string> labels, const FeatureUse& use);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_CLASS_NUMBERS_H_

#ifndef GRADMESH_TESTS_PROPERTY_RANDOM_JOB_H_
#define GRADMESH_TESTS_PROPERTY_RANDOM_JOB_H_

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// A small random job and its data, which follow from a seed.
class RandomJob {
 public:
  explicit RandomJob(uint64_t seed);

  // Returns the job file for one rank. The job reads rows.jsonl, whose lines are rows().
  const std::string& yaml() const { return yaml_; }
  const std::vector<std::string>& rows() const { return rows_; }
  int batch_size() const { return batch_size_; }

  // These two return random settings as YAML. A mesh has at most six ranks.
  std::string DrawMesh();
  std::string DrawLayoutMap(const v1::Program& program);
  // Randomizes the decisions that the planner makes only for large models: blocks, buckets,
  // micro-batches and ZeRO-1.
  void DrawDecisions(const v1::Program& program, v1::Plan& plan);

 private:
  int Between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }
  bool Chance(int percent) { return Between(1, 100) <= percent; }
  std::string OneOf(const std::vector<std::string>& choices) {
    return choices[random_() % choices.size()];
  }
  std::string Numbers(int count);
  std::string Penalty();

  std::string DrawRow();
  std::string DrawSequenceLayers();
  std::string DrawLayers();
  std::string DrawOptimizer();

  std::mt19937_64 random_;
  int batch_size_;
  std::string yaml_;
  std::vector<std::string> rows_;
};

}  // namespace gradmesh

#endif  // GRADMESH_TESTS_PROPERTY_RANDOM_JOB_H_

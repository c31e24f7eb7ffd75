// Generates random jobs, meshes and layouts, and compares each with one rank. All the processes of
// a launch run this together, and each also trains the one-rank baseline for itself.

#include <algorithm>
#include <map>
#include <optional>
#include <random>

#include "absl/log/absl_check.h"
#include "absl/strings/str_join.h"
#include "common/compiler/frontend/build.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"
#include "common/job/batch_schedule.h"
#include "common/job/job_file.h"
#include "common/job/resolve.h"
#include "common/system/process/scratch_directory.h"
#include "coordinator/planner/planner.h"
#include "gtest/gtest.h"
#include "re2/re2.h"
#include "tests/property/random_job.h"
#include "worker/comm/mpi/mpi_communicator.h"
#include "worker/prepare/task.h"
#include "worker/rank/checkpoint/weights_file.h"
#include "worker/rank/feed/batch_reader.h"
#include "worker/rank/parameters/box_packer.h"
#include "worker/rank/train/trainer.h"

namespace gradmesh::rank {
namespace {

constexpr int kDraws = 120;
constexpr int kSteps = 5;
constexpr double kTolerance = 5e-5;

using Settings = std::map<std::string, std::string>;

comm::Communicator* world = nullptr;

// Marks some nodes as mixing rows. That changes where they run, and must not change any result.
void MarkAsMixing(int seed, v1::Graph& graph) {
  if (!graph.ignores_padding()) return;
  std::mt19937_64 random(seed);
  for (v1::Node& node : *graph.mutable_nodes()) {
    // These operators read more than their arguments, and no exported Program has them.
    if (ops::Is(node, {"gradmesh.real_positions", "gradmesh.sparse_matmul"})) continue;
    node.set_mixes_rows(random() % 10 == 0);
  }
}

v1::Task MakeTask(const std::string& yaml, const std::vector<std::string>& rows,
                  const std::string& directory, const Settings& settings,
                  std::optional<int> mixing_seed = std::nullopt) {
  ABSL_CHECK_OK(
      WriteFile(LocalFileSystem(), JoinPath(directory, "rows.jsonl"), absl::StrJoin(rows, "\n")));
  JobFile file = JobFile::Parse(yaml, JoinPath(directory, "job.yaml")).value();
  for (const auto& [path, value] : settings) ABSL_CHECK_OK(file.Set(path, value, "test"));
  v1::Task task;
  *task.mutable_spec() = ResolveJob(file.spec()).value();
  task.mutable_prepare()->set_cache_directory(directory);
  const v1::Prepared prepared = prepare::Prepare(LocalFileSystem(), task).value();
  v1::Task::Train& train = *task.mutable_train();
  *train.mutable_data() = prepared.data();
  *train.mutable_program() = BuildProgram(task.spec(), prepared).value().program;
  if (mixing_seed) MarkAsMixing(*mixing_seed, *train.mutable_program()->mutable_graph());
  *train.mutable_plan() =
      coordinator::MakePlan(task.spec(), train.data(), train.program(), {}).value().plan;
  return task;
}

// Returns the largest error, which is absolute for values below 1 and relative above.
double Distance(const at::Tensor& got, const at::Tensor& want) {
  if (got.numel() == 0) return 0;
  return got.sub(want).abs().div(want.abs().clamp_min(1)).nan_to_num(INFINITY).max().item<double>();
}

class Training {
 public:
  Training(const v1::Task& task, comm::Communicator& ranks)
      : context_(RankContext::Join(task.train().plan(), Device::Cpu(1), ranks).value()),
        model_(LoadModel(LocalFileSystem(), task, context_).value()),
        trainer_(task.spec(), context_, *model_),
        reader_(BatchReader::Open(LocalFileSystem(), task, data::kTrain, context_).value()),
        schedule_(task.spec(), task.train().data()) {}

  void Step(int64_t step) {
    const v1::Position before = schedule_.After(step - 1);
    StepTimer timer;
    loss_ =
        trainer_.Step(reader_.Read(before.epochs(), before.rows()), step, {}, timer)->Read()->loss;
    trainer_.FlushDeferredSteps();
    loss_ += trainer_.TakeLatePenalties(1)->at(0);
    EXPECT_TRUE(std::isfinite(loss_));
  }

  double DistanceFrom(const Training& one_rank) const {
    double distance = std::abs(loss_ - one_rank.loss_) / std::max(1.0, std::abs(one_rank.loss_));
    for (const auto& [mine, theirs] : State(one_rank)) {
      distance = std::max(distance, Distance(mine, theirs));
    }
    return distance;
  }

  void CopyFrom(const Training& one_rank) const {
    for (const auto& [mine, theirs] : State(one_rank)) mine.copy_(theirs);
  }

 private:
  // Pairs each tensor of our weights and optimizer state with the same part of the baseline's.
  std::vector<std::pair<at::Tensor, at::Tensor>> State(const Training& one_rank) const {
    std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
    const Shards& shards = trainer_.shards();
    pairs.reserve(shards.size() * (1 + kernels::kMostStateTensors));
    for (size_t v = 0; v < shards.size(); ++v) {
      pairs.emplace_back(shards[v]->values(),
                         InArray(one_rank.trainer_.shards()[v]->values(), shards[v]->box()));
    }
    const auto& entries = trainer_.optimizer().entries();
    for (size_t e = 0; e < entries.size(); ++e) {
      for (size_t index = 0; index < entries[e].state.size(); ++index) {
        const at::Tensor& whole = one_rank.trainer_.optimizer().entries()[e].state[index];
        pairs.emplace_back(entries[e].state[index], entries[e].shard->TrainedPartOf(
                                                        InArray(whole, entries[e].shard->box())));
      }
    }
    return pairs;
  }

  const RankContext context_;
  const std::unique_ptr<ShardedModel> model_;
  Trainer trainer_;
  const BatchReader reader_;
  const BatchSchedule schedule_;
  double loss_ = 0;
};

class AnyLayout : public testing::Test {
 protected:
  // Returns whether one rank disagrees with itself when the rows of each batch are reversed.
  // Shuffling and dropout would give those rows other batches and masks, so they are off.
  bool DriftsByItself(const RandomJob& job) const {
    std::string yaml = job.yaml();
    RE2::GlobalReplace(&yaml, R"(\b(dropout|rate): 0\.\d)", R"(\1: 0)");
    std::vector<std::string> reversed = job.rows();
    for (size_t first = 0; first < reversed.size(); first += job.batch_size()) {
      std::reverse(reversed.begin() + first,
                   reversed.begin() + std::min(reversed.size(), first + job.batch_size()));
    }
    const v1::Task task = MakeTask(yaml, job.rows(), scratch_->path(), {{"data.shuffle", "false"}});
    const v1::Task other_task =
        MakeTask(yaml, reversed, scratch_->path(), {{"data.shuffle", "false"}});
    Training one(task, *self_);
    Training other(other_task, *self_);
    for (int step = 1; step <= kSteps; ++step) {
      one.Step(step);
      other.Step(step);
    }
    return other.DistanceFrom(one) > kTolerance / 10;
  }

  void Check(int seed) {
    RandomJob job(seed);
    const v1::Task baseline = MakeTask(job.yaml(), job.rows(), scratch_->path(), {});
    Settings settings = {{"layout.mesh", job.DrawMesh()}};
    settings["layout.map"] = job.DrawLayoutMap(baseline.train().program());
    v1::Task task = MakeTask(job.yaml(), job.rows(), scratch_->path(), settings,
                             seed % 4 == 0 ? std::optional(seed) : std::nullopt);
    job.DrawDecisions(task.train().program(), *task.mutable_train()->mutable_plan());
    for (const v1::VariablePlan& layout : task.train().plan().variables()) ++uses_[layout.use()];
    mixing_ += FindRowMixing(task.train().program().graph()) != nullptr ? 1 : 0;
    SCOPED_TRACE(absl::StrCat("seed ", seed, "\n", job.yaml(),
                              absl::StrJoin(settings, "\n", absl::PairFormatter(": "))));

    const bool takes_part = world->rank() < task.spec().resources().ranks();
    const auto ranks = world->Split(takes_part).value();
    if (!takes_part) return;
    Training one_rank(baseline, *self_);
    Training in_step(task, *ranks);
    Training on_its_own(task, *ranks);
    EXPECT_EQ(in_step.DistanceFrom(one_rank), 0) << "in the initial weights";
    for (int step = 1; step <= kSteps; ++step) {
      in_step.CopyFrom(one_rank);
      for (Training* training : {&one_rank, &in_step, &on_its_own}) training->Step(step);
      EXPECT_LE(in_step.DistanceFrom(one_rank), kTolerance) << "in step " << step;
    }
    if (on_its_own.DistanceFrom(one_rank) <= kTolerance) return;
    EXPECT_TRUE(DriftsByItself(job))
        << "the whole run is off by " << on_its_own.DistanceFrom(one_rank);
    ++drifting_;
  }

  const std::unique_ptr<ScratchDirectory> scratch_ = ScratchDirectory::Create().value();
  const std::unique_ptr<comm::Communicator> self_ = world->Split(world->rank()).value();
  std::map<int, int> uses_;
  int drifting_ = 0;
  int mixing_ = 0;
};

TEST_F(AnyLayout, AgreesWithOneRank) {
  for (int seed = 1; seed <= kDraws; ++seed) Check(seed);
  EXPECT_LT(drifting_, kDraws / 10);
  EXPECT_GT(mixing_, kDraws / 8);
  for (int use = v1::VariablePlan::REPLICA; use <= v1::VariablePlan::Use_MAX; ++use) {
    EXPECT_GT(uses_[use], kDraws / 2) << "too few draws have the use " << use;
  }
  std::cout << drifting_ << " of " << kDraws << " draws drift by themselves\n";
}

}  // namespace
}  // namespace gradmesh::rank

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // An error on one rank must end the launch, or the others would wait for it.
  GTEST_FLAG_SET(catch_exceptions, false);
  auto mpi = gradmesh::comm::StartMpi().value();
  gradmesh::rank::world = mpi.get();
  const int status = RUN_ALL_TESTS();
  mpi.reset();
  gradmesh::comm::StopMpi();
  return status;
}

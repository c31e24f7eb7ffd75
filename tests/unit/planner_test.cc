#include "coordinator/planner/planner.h"

#include "common/compiler/cost/estimate.h"
#include "common/compiler/frontend/build.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/sizes.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/optimizer/settings.h"
#include "common/compiler/passes/lowering.h"
#include "tests/unit/support.h"

namespace gradmesh::coordinator {
namespace {

struct Planned {
  explicit Planned(const Settings& settings)
      : spec(SmallJob(settings)),
        program(BuildProgram(spec, SmallData()).value().program),
        plan(PlanOf(MakePlan(spec, SmallData().data(), program, {}))) {}

  static absl::StatusOr<v1::Plan> PlanOf(const absl::StatusOr<CostedPlan>& costed) {
    if (!costed.ok()) return costed.status();
    return costed->plan;
  }

  v1::JobSpec spec;
  v1::Program program;
  absl::StatusOr<v1::Plan> plan;
};

TEST(Planner, SplitsLargeTablesAndDividesTheBatch) {
  const Planned job({{"resources.ranks", "4"}, {"model.layers.table.embedding.input_dim", "1e7"}});
  EXPECT_EQ(FormatMesh(job.plan->mesh()), "data=4,model=1");
  EXPECT_EQ(FormatLayout(job.plan->variables(0)), "[data+model, unsharded]");
  EXPECT_EQ(job.plan->variables(0).use(), v1::VariablePlan::ROUTE);
  EXPECT_EQ(job.plan->variables(1).use(), v1::VariablePlan::REPLICA);
  EXPECT_THAT(job.plan->batch_rows(), ElementsAre(3, 3, 2, 2));
}

TEST(Planner, TheFirstMatchingRuleWinsAndGivesTheModelAxisRanks) {
  const Planned job(
      {{"resources.ranks", "2"},
       {"layout.map", "[{match: out/kernel, dims: [model, unsharded]}, {match: 'out/.*'}]"}});
  EXPECT_EQ(FormatMesh(job.plan->mesh()), "data=1,model=2");
  EXPECT_EQ(job.plan->variables(1).use(), v1::VariablePlan::GATHER);
  EXPECT_EQ(FormatLayout(job.plan->variables(2)), "[unsharded]");
}

TEST(Planner, GivesRanksToEveryAxisThatTheMapNames) {
  const auto mesh = [](const std::string& dims) {
    return FormatMesh(Planned({{"resources.ranks", "6"},
                               {"layout.map", "{match: out/kernel, dims: " + dims + "}"}})
                          .plan->mesh());
  };
  EXPECT_EQ(mesh("[data, unsharded]"), "data=6,model=1");
  EXPECT_EQ(mesh("[model, unsharded]"), "data=1,model=6");
  EXPECT_EQ(mesh("[model, data]"), "data=2,model=3");
}

TEST(Planner, AnEvaluationRunsNoMoreRowsAtOnceThanTraining) {
  const Planned job({{"resources.ranks", "2"}});
  EXPECT_EQ(MicroBatchCount(*job.plan, 10), 1);
  EXPECT_EQ(MicroBatchCount(*job.plan, 101), 11);
}

TEST(Planner, RefusesRulesThatDoNotFit) {
  const auto error = [](const std::string& map) {
    return std::string(Planned({{"layout.map", map}}).plan.status().message());
  };
  EXPECT_THAT(error("{match: out/kernal}"), HasSubstr(R"(did you mean "out/kernel")"));
  EXPECT_THAT(error("{match: out/kernel, dims: [model]}"), HasSubstr("has the shape [4, 1]"));
  EXPECT_THAT(error("{match: out/kernel, dims: [model, data+model]}"),
              HasSubstr("only one dimension"));
}

TEST(Planner, StopsWhenItIsCancelled) {
  const Planned job({});
  std::stop_source source;
  source.request_stop();
  EXPECT_EQ(
      MakePlan(job.spec, SmallData().data(), job.program, {}, source.get_token()).status().code(),
      absl::StatusCode::kCancelled);
}

TEST(Planner, NoRankNeedsMoreThanTheFirstByWhichItSearches) {
  const Planned job({{"layout.mesh", "{data: 2, model: 3}"},
                     {"layout.map",
                      "[{match: table/embeddings, dims: [data, model]},"
                      " {match: out/kernel, dims: [data+model, unsharded]}]"}});
  const CostModel model(job.spec, SmallData().data(), job.program,
                        OptimizerStateCounts(job.spec.optimizer(), job.program), *job.plan);
  const v1::Estimate all = model.EstimateAllRanks();
  ASSERT_EQ(all.ranks_size(), 6);
  EXPECT_EQ(all.ranks(0).total(), model.EstimateFullestRank().ranks(0).total());
  for (const auto& rank : all.ranks()) EXPECT_LE(rank.total(), all.ranks(0).total());
  EXPECT_LT(all.ranks(5).total(), all.ranks(0).total());
}

TEST(Planner, AResultThatLacksTheShardedDimensionStartsNoTensorParallelRegion) {
  Planned job({{"layout.mesh", "{model: 2}"},
               {"model.layers",
                "[{inputs: user, embedding: {output_dim: 4}}, {name: wide, dense: {units: 4}},"
                " {name: out, dense: {units: 1}}]"},
               {"layout.map", "{match: wide/kernel, dims: [unsharded, model]}"}});
  v1::Graph& graph = *job.program.mutable_graph();
  const int result = graph.nodes(1).results(0);
  graph.mutable_values(result)->clear_shape();
  graph.mutable_values(result)->clear_row_dimension();
  v1::Node& size = *graph.add_nodes();
  size.set_op("aten.sym_size.int");
  size.add_arguments()->set_value(result);
  size.add_arguments()->set_integer(0);
  size.add_results(graph.values_size());
  graph.add_values()->set_form(v1::Value::SCALAR);
  EXPECT_EQ(MakePlan(job.spec, SmallData().data(), job.program, {})->plan.variables(1).use(),
            v1::VariablePlan::GATHER);
}

TEST(Planner, RefusesMorePatternsThanItCanMatchQuickly) {
  v1::JobSpec spec = SmallJob();
  auto& layers = *spec.mutable_model()->mutable_layers();
  for (int i = 0; i < 500; ++i) {
    v1::Layer next = layers[1];
    next.set_name(absl::StrCat("more", i));
    layers.Add(std::move(next));
  }
  for (int i = 0; i < 20'000; ++i) spec.mutable_layout()->add_map()->set_match(".*");
  EXPECT_THAT(BuildProgram(spec, SmallData()).status().message(),
              HasSubstr("20,000 patterns for 1,003 variables"));
}

TEST(Lowering, BlocksPassTheirValuesOnAndEveryReplicaIsInOneBucket) {
  const Planned job({{"layout.mesh", "{data: 2}"},
                     {"model.layers",
                      "[{inputs: user, embedding: {output_dim: 3000}}, {dense: {units: 3000}},"
                      " {dense: {units: 3000}}, {name: out, dense: {units: 1}}]"}});
  const std::vector<Block> blocks = Lower(Specialize(job.program, *job.plan, job.spec.train()),
                                          *job.plan, TrainingResults(job.program.graph()));
  ASSERT_EQ(blocks.size(), 3);
  std::vector<int> summed;
  for (size_t b = 0; b < blocks.size(); ++b) {
    EXPECT_EQ(blocks[b].inputs, b == 0 ? std::vector<int>() : blocks[b - 1].outputs);
    for (const auto& bucket : blocks[b].buckets) {
      summed.insert(summed.end(), bucket.begin(), bucket.end());
    }
  }
  EXPECT_THAT(summed, ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST(Lowering, MixedPrecisionNarrowsProductsButNeitherMasterWeightsNorLosses) {
  const Planned job({{"train.precision", "mixed_float16"},
                     {"model.layers",
                      "[{inputs: user, embedding: {output_dim: 4}}, {dense: {units: 4, activation: "
                      "relu}}, {layer_normalization: {}}, {name: out, dense: {units: 1}}]"}});
  const v1::Program program = Specialize(job.program, *job.plan, job.spec.train());
  std::vector<std::string> steps;
  for (const v1::Node& node : program.graph().nodes()) {
    steps.push_back(
        absl::StrCat(node.op(), node.widens() ? " widens " : " ",
                     v1::DataType_Name(program.graph().values(node.results(0)).type())));
  }
  EXPECT_THAT(steps, ElementsAre("gradmesh.lookup FLOAT32", "aten.to.dtype FLOAT16",
                                 "gradmesh.linear FLOAT16", "aten.relu.default FLOAT16",
                                 "aten.layer_norm.default widens FLOAT16",
                                 "gradmesh.linear FLOAT16", "gradmesh.mse widens FLOAT32"));
  for (const v1::Variable& variable : program.variables()) EXPECT_EQ(variable.type(), v1::FLOAT32);
}

TEST(Sizes, AnExpressionGetsTheSizesOfItsNames) {
  const auto bound = [](const std::string& symbol) {
    const Dim dim = Substituted({0, symbol}, {{"B", Dim::Rows()}, {"T", {9, "len(x)"}}, {"T2", 7}});
    return absl::StrCat(dim.size, " ", dim.symbol);
  };
  EXPECT_EQ(bound("B*(T - 1)"), "8 B*(len(x) - 1)");
  EXPECT_EQ(bound("(T2 + 2)/2*3 - T2 % 4"), "9 ");
  EXPECT_EQ(bound("max(1, 9 + -T2/2)"), "5 ");
  EXPECT_EQ(bound("min(T, 4)"), "4 min(len(x), 4)");
  for (const std::string bad : {"T3", "T2/0", "(T2", "T2 T2", "99999999999*99999999999"}) {
    EXPECT_EQ(bound(bad), "0 " + bad);
  }
}

}  // namespace
}  // namespace gradmesh::coordinator

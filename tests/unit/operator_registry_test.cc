#include <map>
#include <string>

#include "common/compiler/frontend/build.h"
#include "common/compiler/ir/verify.h"
#include "common/compiler/ops/registry.h"
#include "tests/unit/support.h"

namespace gradmesh {
namespace {

TEST(OperatorRegistry, EveryDefinitionHasTheArgumentsThatItsRulesRead) {
  using Sharding = v1::ShardingRule;
  const std::multimap<int, std::string> by_sharding = {
      {Sharding::TRANSPOSE, "dim0"},
      {Sharding::TRANSPOSE, "dim1"},
      {Sharding::PERMUTE, "dims"},
      {Sharding::EXPAND, "size"},
      {Sharding::ALONG_DIM, "dim"},
      {Sharding::BY_HEADS, "query"},
      {Sharding::BY_HEADS, "key"},
      {Sharding::BY_HEADS, "value"},
      {Sharding::PROJECTION, "x"},
      {Sharding::PROJECTION, "weight"},
      {Sharding::PROJECTION, "bias"},
      {Sharding::LOSS_OF_CLASS_INDEX, "label"},
      {Sharding::LOSS_OF_CLASS_PROBABILITIES, "label"},
  };
  const std::multimap<int, std::string> by_trait = {
      {v1::Trait::READS_ROWS, "table"},         {v1::Trait::READS_ROWS, "ids"},
      {v1::Trait::SELECTS_BY_MODE, "training"}, {v1::Trait::SELECTS_BY_MODE, "evaluation"},
      {v1::Trait::BATCH_STATISTICS, "frozen"},  {v1::Trait::COLLECTIVE, "x"},
      {v1::Trait::CROSS_ENTROPY, "x"},          {v1::Trait::CROSS_ENTROPY, "from_logits"},
  };
  ASSERT_GT(ops::Registry().op_size(), 250);
  for (const v1::Operator& definition : ops::Registry().op()) {
    const auto expect_all = [&](const std::multimap<int, std::string>& needs, int key) {
      for (auto [need, end] = needs.equal_range(key); need != end; ++need) {
        EXPECT_TRUE(ops::HasParameter(definition, need->second))
            << definition.name() << " lacks " << need->second;
      }
    };
    expect_all(by_sharding, definition.sharding());
    for (const int trait : definition.traits()) expect_all(by_trait, trait);
    EXPECT_EQ(definition.has_projection(), definition.sharding() == Sharding::PROJECTION)
        << definition.name();
  }
}

TEST(OperatorRegistry, AProgramMayUseOnlyWhatIsDefined) {
  for (const char* op : {"aten.sqrt.default", "aten.add.Scalar", "gradmesh.attention"}) {
    EXPECT_TRUE(ops::IsAllowed(op)) << op;
  }
  for (const char* op : {"aten.sqrt", "aten.poisson.default", "aten.add.Tensor.more", "aten.", "",
                         "gradmesh.atention", "lowered.gather_rows"}) {
    EXPECT_FALSE(ops::IsAllowed(op)) << op;
  }
}

TEST(OperatorRegistry, AMisspeltNameInOurOwnCodeIsNotSilent) {
  v1::Node node;
  node.set_op("gradmesh.linear");
  EXPECT_DEATH(ops::Is(node, {"aten.sqtr"}), "no operator aten.sqtr");
  EXPECT_DEATH(ops::ArgumentOf(node, "wieght"), "no argument wieght");
}

TEST(OperatorRegistry, AProgramWithWrongArgumentsIsRefusedByName) {
  v1::Program program = BuildProgram(SmallJob(), SmallData()).value().program;
  ASSERT_TRUE(VerifyProgram(program).ok());
  v1::Node& linear = *program.mutable_graph()->mutable_nodes(1);
  ops::MutableArgument(linear, "transposed").set_text("no");
  EXPECT_THAT(
      VerifyProgram(program).message(),
      AllOf(HasSubstr("gradmesh.linear"), HasSubstr(R"("transposed" must have the type bool)")));
  linear.mutable_arguments()->RemoveLast();
  EXPECT_THAT(VerifyProgram(program).message(), HasSubstr("it has 3 arguments, but takes 4"));
}

}  // namespace
}  // namespace gradmesh

#include "absl/strings/str_replace.h"
#include "common/base/text.h"
#include "common/job/reflection.h"
#include "tests/unit/support.h"

namespace gradmesh {
namespace {

std::string ErrorOf(std::string_view from, std::string_view to) {
  const auto file = JobFile::Parse(absl::StrReplaceAll(kSmallJob, {{from, to}}), "job.yaml");
  const absl::Status status =
      file.ok() ? file->Locate(ResolveJob(file->spec()).status()) : file.status();
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
  return std::string(status.message());
}

TEST(JobFile, ExpandsShorthandAndFillsDefaults) {
  const v1::JobSpec spec = SmallJob();
  EXPECT_EQ(spec.version(), 1);
  EXPECT_THAT(spec.data().train(), ElementsAre("/jobs/rows.csv"));
  EXPECT_THAT(spec.model().layers(1).inputs(), ElementsAre("table"));
  EXPECT_EQ(spec.losses(0).output(), "out");
  EXPECT_EQ(spec.optimizer().adam().beta_2(), 0.999);
  EXPECT_TRUE(spec.data().shuffle());
}

TEST(JobFile, KeepsAnExplicitZeroOrFalse) {
  const v1::JobSpec spec = SmallJob({{"optimizer.adam.beta_1", "0"}, {"data.shuffle", "false"}});
  EXPECT_EQ(spec.optimizer().adam().beta_1(), 0);
  EXPECT_FALSE(spec.data().shuffle());
}

TEST(JobFile, ReadsNumbersAsPeopleWriteThem) {
  const v1::JobSpec spec = SmallJob({{"optimizer.adam.learning_rate", "1e-5"},
                                     {"train.batch_size", "1_000"},
                                     {"model.layers.table.embedding.input_dim", "1e6"}});
  EXPECT_EQ(spec.optimizer().adam().learning_rate(), 1e-5);
  EXPECT_EQ(spec.train().batch_size(), 1000);
  EXPECT_EQ(spec.model().layers(0).embedding().input_dim(), 1000000);
}

TEST(JobFile, SettingOneOfTwoAlternativesDropsTheOther) {
  const v1::JobSpec spec = SmallJob({{"train.steps", "7"}, {"optimizer.sgd", "{}"}});
  EXPECT_FALSE(spec.train().has_epochs());
  EXPECT_TRUE(spec.optimizer().has_sgd());
}

TEST(JobFile, CanonicalJsonIsTheSameJob) {
  const std::string json =
      ToJson(SmallJob({{"layout.mesh", "{data: -1, model: 2}"}, {"resources.ranks", "6"}}));
  const v1::JobSpec again = ResolveJob(JobFile::Parse(json, "job.json")->spec()).value();
  EXPECT_EQ(again.layout().mesh().data(), 3);
  EXPECT_EQ(ToJson(again), json);
}

TEST(JobFile, ErrorsNameTheLineTheValueAndWhatWouldBeRight) {
  EXPECT_THAT(ErrorOf("units", "unitz"),
              AllOf(HasSubstr("job.yaml:10:"), HasSubstr(R"("unitz"; did you mean "units"?)")));
  EXPECT_EQ(ErrorOf("units: 1", "units: 0"),
            "job.yaml:10: model.layers[1].dense.units: found 0, but it must be at least 1");
  EXPECT_THAT(ErrorOf("epochs: 2", "epochs: 2, epochs: 3"), HasSubstr("already given"));
  EXPECT_THAT(ErrorOf("epochs: 2", "epochs: 2, steps: 3"), HasSubstr("found both"));
  EXPECT_THAT(ErrorOf("optimizer: adam", ""), HasSubstr("job.yaml: optimizer: this key is needed"));
  EXPECT_THAT(ErrorOf("name: small", ",a,b"), HasSubstr("more follows"));
  EXPECT_THAT(ErrorOf("loss: mse", "loss: mse, from_logits"), HasSubstr("has no value"));
  EXPECT_THAT(ErrorOf("name: small", "version: 99"), HasSubstr("has version 99"));
}

TEST(JobFile, RefusesAliasesThatExpandWithoutBound) {
  std::string names = "a";
  std::string layers = "*layer";
  for (int i = 0; i < 1000; ++i) {
    names += ",a";
    layers += ",*layer";
  }
  EXPECT_THAT(
      JobFile::Parse("model: {layers: [&layer {inputs: [" + names + "]}," + layers + "]}", "j"),
      FailsWith(absl::StatusCode::kInvalidArgument, "too large"));
}

TEST(Text, ControlCharactersAndBrokenUtf8StayText) {
  EXPECT_EQ(Printable("a\x1b[2J\n\xff é \xc2\x9b"), R"(a\x1b[2J\n\xff é \xc2\x9b)");
}

}  // namespace
}  // namespace gradmesh

// `gradmesh demo`: a first run that needs no file and no network.

#include <cmath>
#include <iostream>

#include "absl/strings/str_format.h"
#include "client/cli/commands/commands.h"
#include "client/cli/local/empty_folder.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/file_system.h"

namespace gradmesh::cli {
namespace {

constexpr char kDemoJob[] = R"(name: films
data:
  train: ratings.csv
  eval_fraction: 0.1
  features:
    user: {category: {}}
    film: {category: {}}
    rating: {number: {}}
model:
  layers:
    - {name: u, inputs: [user], embedding: {output_dim: 8}}
    - {name: f, inputs: [film], embedding: {output_dim: 8}}
    - {inputs: [u, f], dot: {axes: 1}}
    - {name: score, dense: {units: 1, bias_initializer: {constant: {value: 3}}}}
losses:
  - {output: score, label: rating, loss: mse, metrics: [rmse]}
optimizer:
  adam: {learning_rate: 0.01}
train: {batch_size: 512, epochs: 8}
# On a host with only one GPU, the job may train on one rank.
resources: {min_ranks: 1}
)";

// Returns a CSV file of ratings. Each follows from the dot product of a user's and a film's hidden
// vectors, so the demo's matrix factorization can learn them.
std::string MadeUpRatings() {
  constexpr int kRatings = 50'000;
  constexpr int kUsers = 500;
  constexpr int kFilms = 200;
  constexpr int kTraits = 3;
  const auto trait = [](std::string_view owner, uint64_t number, int which) {
    return 2 * UnitFloat(RandomBits(DeriveKey(number, owner), which)) - 1;
  };
  std::string text = "user,film,rating\n";
  for (int row = 0; row < kRatings; ++row) {
    const uint64_t user = RandomBits(row, 0) % kUsers;
    const uint64_t film = RandomBits(row, 1) % kFilms;
    float match = 0;
    for (int i = 0; i < kTraits; ++i) match += trait("user", user, i) * trait("film", film, i);
    absl::StrAppendFormat(&text, "u%d,f%d,%.0f\n", user, film, 3 + 2 * std::tanh(match));
  }
  return text;
}

void Announce(const std::string& command) {
  std::cout << "\n$ gradmesh " << Printable(command) << '\n' << std::flush;
}

}  // namespace

absl::Status Demo(const Arguments& arguments) {
  const std::string folder = arguments.out.empty() ? "gradmesh-demo" : arguments.out;
  GM_RETURN_IF_ERROR(CheckIsNewOrEmpty(folder));
  Arguments training = {.out = JoinPath(folder, "model"),
                        .job = {.path = JoinPath(folder, "job.yaml"), .ranks = 2}};
  const std::string ratings = JoinPath(folder, "ratings.csv");
  GM_RETURN_IF_ERROR(WriteFile(AnyFileSystem(), ratings, MadeUpRatings()));
  GM_RETURN_IF_ERROR(WriteFile(AnyFileSystem(), training.job.path, kDemoJob));
  std::cout << "Wrote made-up film ratings to " << Printable(ratings) << ".\n";

  Announce(absl::StrCat("run ", training.job.path, " --ranks 2 --out ", training.out));
  GM_RETURN_IF_ERROR(Run(training));
  Announce(absl::StrCat("predict ", training.out, " --input user=u7 --input film=f42"));
  return Predict({.source = training.out, .inputs = {"user=u7", "film=f42"}});
}

}  // namespace gradmesh::cli

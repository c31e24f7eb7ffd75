#include "worker/rank/checkpoint/model_writer.h"

#include <algorithm>
#include <optional>

#include "ATen/ops/empty.h"
#include "ATen/ops/from_blob.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/mesh/layout.h"
#include "worker/rank/parameters/box_packer.h"

namespace gradmesh::rank {
namespace {

using checkpoint::WeightsFile;

constexpr absl::Duration kLongestSavePause = absl::Seconds(30);

at::ScalarType SavedType(const Shard& shard) {
  const at::ScalarType type = shard.values().scalar_type();
  return Has16Bits(type) ? at::kFloat : type;
}

absl::Status CheckFinite(const RankContext& context, const Shard& shard) {
  const Device& device = context.device();
  const at::Tensor count = device.Zeros({}, at::kDouble);
  device.kernels().CountNonFinite(device.stream(), DataOf<float>(shard.values()),
                                  shard.values().numel(), DataOf<double>(count));
  GM_ASSIGN_OR_RETURN(const at::Tensor found, context.ToHost(count));
  if (found.item<double>() == 0) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("training has left ", Quoted(shard.variable().name()),
                                            " not finite; lower the learning rate"));
}

std::string_view BytesIn(const at::Tensor& host) {
  return {static_cast<const char*>(host.const_data_ptr()), host.nbytes()};
}

// One try at writing the model. A storage error does not end a rank's part in the exchanges, since
// the others would wait for it. It is kept until the try is over.
class ModelWriter {
 public:
  ModelWriter(FileSystem& files, const v1::Task& task, const RankContext& context,
              const Shards& shards)
      : files_(files), task_(task), context_(context), shards_(shards) {}

  // Returns only errors of the device and of the exchanges.
  absl::Status Write(const checkpoint::Description& description) {
    const std::vector<WeightsFile> weights =
        checkpoint::PlanWeightsFiles(task_.spec(), task_.train().program());
    for (const auto& [name, contents] : description) {
      if (written_.ok()) written_ = WriteFile(files_, JoinPath(task_.directory(), name), contents);
    }
    if (context_.rank() == 0 && written_.ok()) {
      written_ = checkpoint::WriteWeightsIndex(files_, task_.directory(), weights);
    }
    for (std::span left = weights; !left.empty();) {
      const size_t count = std::min<size_t>(left.size(), ranks());
      GM_RETURN_IF_ERROR(WriteAtOnce(left.first(count)));
      left = left.subspan(count);
    }
    return absl::OkStatus();
  }

  const absl::Status& written() const { return written_; }

  // Frees the space of this rank's files of weights, which a failed try would keep from the next.
  void RemoveWeights() const {
    for (const std::string& path : paths_) files_.RemoveAll(path).IgnoreError();
  }

 private:
  // The slabs that each writer needs, by the writer's rank.
  using Wanted = std::map<int, const WeightsFile::Slab*>;

  int ranks() const { return context_.host_world().size(); }

  // The writers are as far apart as they can be, so that as many hosts as possible share the work.
  absl::Status WriteAtOnce(std::span<const WeightsFile> weights) {
    std::map<int, std::vector<WeightsFile::Slab>> slabs;
    std::optional<safetensors::FileWriter> writer;
    size_t rounds = 0;
    for (size_t i = 0; i < weights.size(); ++i) {
      const auto rank = static_cast<int>(i * ranks() / weights.size());
      slabs[rank] = weights[i].Slabs(task_.train().program());
      rounds = std::max(rounds, slabs[rank].size());
      if (rank != context_.rank() || !written_.ok()) continue;
      auto created = weights[i].Create(files_, task_.directory(), task_.train().data());
      written_ = created.status();
      if (created.ok()) writer = *std::move(created);
      paths_.push_back(JoinPath(task_.directory(), weights[i].name));
    }
    for (size_t round = 0; round < rounds; ++round) {
      Wanted wanted;
      for (const auto& [rank, list] : slabs) {
        if (round < list.size()) wanted[rank] = &list[round];
      }
      GM_ASSIGN_OR_RETURN(const at::Tensor slab, Exchange(wanted));
      if (slab.defined() && written_.ok()) written_ = writer->Append(BytesIn(slab));
    }
    if (writer && written_.ok()) written_ = writer->Commit();
    return absl::OkStatus();
  }

  // Returns the part of a slab that a rank sends, or nothing. Only the first replica sends.
  std::optional<Box> PartOf(const WeightsFile::Slab& slab, int rank) const {
    const Shard& shard = *shards_[slab.variable];
    const v1::Mesh& mesh = context_.mesh();
    if (IndexInGroup(mesh, ReplicaAxes(shard.layout()), rank) != 0) return std::nullopt;
    Box part = Overlap(ShardOf(mesh, shard.layout(), shard.variable().shape(), rank), slab.box);
    return part.elements() == 0 ? std::nullopt : std::optional(std::move(part));
  }

  // Sends each writer its slab, and returns the one that this rank has wanted, if any.
  absl::StatusOr<at::Tensor> Exchange(const Wanted& wanted) const {
    std::string sent;
    std::vector<Range> to(ranks());
    for (const auto& [rank, slab] : wanted) {
      const std::optional<Box> part = PartOf(*slab, context_.rank());
      if (!part) continue;
      const Shard& shard = *shards_[slab->variable];
      const at::Tensor values = InArray(shard.values(), part->Within(shard.box()));
      GM_ASSIGN_OR_RETURN(const at::Tensor host,
                          context_.ToHost(values.to(SavedType(shard)).contiguous()));
      to[rank].begin = std::ssize(sent);
      sent += BytesIn(host);
      to[rank].end = std::ssize(sent);
    }

    at::Tensor whole;
    std::map<int, Box> parts;
    std::vector<Range> from(ranks());
    int64_t total = 0;
    if (const auto own = wanted.find(context_.rank()); own != wanted.end()) {
      const WeightsFile::Slab& slab = *own->second;
      whole = at::empty(slab.box.shape, SavedType(*shards_[slab.variable]));
      for (int rank = 0; rank < ranks(); ++rank) {
        const std::optional<Box> part = PartOf(slab, rank);
        if (!part) continue;
        parts[rank] = part->Within(slab.box);
        from[rank] = {total, total + part->elements() * whole.element_size()};
        total = from[rank].end;
      }
    }
    std::string received(total, '\0');
    GM_RETURN_IF_ERROR(context_.host_world().AllToAll({}, sent.data(), to, received.data(), from));
    for (const auto& [rank, part] : parts) {
      InArray(whole, part)
          .copy_(at::from_blob(&received[from[rank].begin], part.shape, whole.options()));
    }
    return whole;
  }

  FileSystem& files_;
  const v1::Task& task_;
  const RankContext& context_;
  const Shards& shards_;
  absl::Status written_;
  std::vector<std::string> paths_;
};

}  // namespace

absl::Status SaveModel(FileSystem& files, const v1::Task& task, const RankContext& context,
                       const Shards& shards, const checkpoint::Description& description,
                       RankReporter& reporter) {
  for (const auto& shard : shards) {
    if (!shard->is_first_replica() || !shard->variable().trainable()) continue;
    GM_RETURN_IF_ERROR(Annotate("the model is not saved", CheckFinite(context, *shard)));
  }
  const absl::Time deadline = absl::Now() + absl::Seconds(task.spec().recovery().save_timeout());
  for (absl::Duration pause = absl::Seconds(1);; pause = std::min(2 * pause, kLongestSavePause)) {
    ModelWriter writer(files, task, context, shards);
    GM_RETURN_IF_ERROR(writer.Write(description));
    const absl::Status& status = writer.written();
    int64_t failures = status.ok() ? 0 : 1;
    GM_RETURN_IF_ERROR(context.host_world().AllReduce({}, &failures, 1, comm::Type::kInt64,
                                                      comm::Reduction::kSum));
    if (failures == 0) return absl::OkStatus();
    writer.RemoveWeights();
    // A rank that gives up ends the attempt, so the others need not hear of it.
    if (!status.ok()) {
      if (!absl::IsUnavailable(status) || absl::Now() >= deadline) {
        return Annotate("the model is not saved", status);
      }
      reporter.Warn(
          absl::StrCat("cannot save the model, and will keep trying: ", status.message()));
    }
    absl::SleepFor(std::min(pause, deadline - absl::Now()));
  }
}

}  // namespace gradmesh::rank

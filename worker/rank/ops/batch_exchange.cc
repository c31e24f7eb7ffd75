#include "worker/rank/ops/batch_exchange.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ATen/ops/cat.h"
#include "ATen/ops/stack.h"
#include "ATen/ops/view_as_complex.h"
#include "ATen/ops/view_as_real.h"
#include "common/base/status.h"
#include "common/compiler/ops/registry.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/parameters/box_packer.h"

namespace gradmesh::rank {
namespace {

// Returns a contiguous copy in a type that collectives can reduce.
at::Tensor ToReducible(const at::Tensor& x) {
  if (x.is_complex()) return ToReducible(at::view_as_real(x.resolve_conj()));
  const at::ScalarType floats = x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  return x.to(x.is_floating_point() ? floats : at::kLong, /*non_blocking=*/false, /*copy=*/true,
              at::MemoryFormat::Contiguous);
}

at::Tensor FromReducible(const at::Tensor& x, at::ScalarType type) {
  return at::isComplexType(type) ? at::view_as_complex(x) : x.to(type);
}

comm::Type ReducibleTypeOf(const at::Tensor& x) {
  if (!x.is_floating_point()) return comm::Type::kInt64;
  return x.scalar_type() == at::kDouble ? comm::Type::kFloat64 : comm::Type::kFloat32;
}

// Reverses the order of numbers, so that a maximum finds a minimum. It is its own inverse.
at::Tensor Mirrored(const at::Tensor& x) {
  return x.is_floating_point() ? x.neg() : x.bitwise_not();
}

// A collective's maximum may drop a NaN, so a flag for each element travels beside the numbers.
at::Tensor WithNanFlags(const at::Tensor& x) {
  const at::Tensor is_nan = x.isnan();
  return at::stack({x.masked_fill(is_nan, 0), is_nan.to(x.scalar_type())});
}

at::Tensor WithoutNanFlags(const at::Tensor& x) {
  return x.is_floating_point() ? x[0].masked_fill(x[1].gt(0), NAN) : x[0];
}

absl::Status RowsDifferInSize() {
  return BadInput(
      "rows that differ in length run apart, but here the model needs them together; give the "
      "features a \"length\", or set data.mask_padding to false");
}

}  // namespace

BatchExchange::BatchExchange(const RankContext& context, const v1::Graph& graph,
                             const v1::Node& node, std::span<const Batch> batches)
    : context_(&context),
      batches_(batches),
      dimension_(graph.values(node.results(0)).row_dimension()) {
  if (ops::Is(node, {"lowered.gather_batch"})) return;
  const std::string_view reduction = ops::ArgumentOf(node, "reduction").text();
  kind_ = reduction == "sum" ? Kind::kSum : reduction == "max" ? Kind::kMax : Kind::kMin;
}

void BatchExchange::Add(const at::Tensor& term) {
  const Batch& batch = batches_[shapes_.size()];
  type_ = term.scalar_type();
  shapes_.push_back(term.sizes().vec());
  if (kind_ == Kind::kGather) {
    // The copy frees the activation that the term may be a view of.
    const at::Tensor rows = ToRows(term.detach(), batch.tensor_rows());
    terms_.push_back(rows.narrow(0, 0, batch.share.size()).clone(at::MemoryFormat::Contiguous));
    if (rows.sizes().slice(1) != terms_[0].sizes().slice(1)) ThrowIfError(RowsDifferInSize());
    return;
  }
  if (shapes_.back() != shapes_[0]) ThrowIfError(RowsDifferInSize());
  at::Tensor own = ToReducible(term.detach());
  if (kind_ != Kind::kSum) own = WithNanFlags(kind_ == Kind::kMin ? Mirrored(own) : own);
  if (batch.is_dummy()) {
    const at::Scalar lowest = own.is_floating_point() ? at::Scalar(-INFINITY) : INT64_MIN;
    own.fill_(kind_ == Kind::kSum ? at::Scalar(0) : lowest);
  }
  if (!terms_.empty()) own = kind_ == Kind::kSum ? own.add_(terms_[0]) : own.maximum(terms_[0]);
  terms_ = {own};
}

at::Tensor BatchExchange::Finish() {
  if (terms_.empty()) return {};
  if (batches_[0].positions) CheckSameSizes();
  if (kind_ == Kind::kGather) return Gather();
  at::Tensor total = std::exchange(terms_, {})[0].contiguous();
  AllReduce(total, kind_ == Kind::kSum ? comm::Reduction::kSum : comm::Reduction::kMax);
  if (kind_ != Kind::kSum) total = WithoutNanFlags(total);
  return FromReducible(kind_ == Kind::kMin ? Mirrored(total) : total, type_);
}

void BatchExchange::SumGradients(const at::Tensor& gradient) {
  at::Tensor all = gradient;
  if (kind_ == Kind::kGather) {
    std::vector<int64_t> positions(places_.size());
    for (int64_t row = 0; row < std::ssize(places_); ++row) positions[places_[row]] = row;
    all = Reordered(ToRows(all, std::ssize(places_)), positions);
  }
  all = ToReducible(all);
  if (std::ranges::all_of(batches_, &Batch::is_dummy)) all.zero_();
  comm::Communicator& world = context_->world();
  if (kind_ == Kind::kSum) {
    AllReduce(all, comm::Reduction::kSum);
  } else if (world.size() > 1) {
    std::vector<int64_t> shape = all.sizes().vec();
    shape[0] = shares_[world.rank()].size();
    at::Tensor own = all.new_empty(shape);
    ThrowIfError(world.ReduceScatter(context_->device().stream(), all.data_ptr(),
                                     Scaled(shares_, all.numel() / all.size(0)), own.data_ptr(),
                                     ReducibleTypeOf(all)));
    all = std::move(own);
  }
  gradient_ = FromReducible(all, type_);
}

at::Tensor BatchExchange::GradientOf(size_t micro_batch) const {
  if (batches_[micro_batch].is_dummy()) return gradient_.new_zeros(shapes_[micro_batch]);
  if (kind_ == Kind::kSum) return gradient_;
  int64_t first = 0;
  for (const Batch& earlier : batches_.first(micro_batch)) first += earlier.share.size();
  return FromRows(gradient_.narrow(0, first, batches_[micro_batch].share.size()));
}

at::Tensor BatchExchange::ToRows(const at::Tensor& x, int64_t rows) const {
  return x.movedim(dimension_, 0).unflatten(0, {rows, x.size(dimension_) / rows});
}

at::Tensor BatchExchange::FromRows(const at::Tensor& x) const {
  return x.flatten(0, 1).movedim(0, dimension_);
}

// The frontend refuses such a job if the Program's shapes show it. They do not if the model was
// trained on rows of one length, and is evaluated on others.
void BatchExchange::CheckSameSizes() const {
  const int64_t size = Product(terms_[0].sizes().slice(kind_ == Kind::kGather ? 1 : 0).vec());
  std::array<int64_t, 2> bounds = {size, -size};
  ThrowIfError(context_->host_world().AllReduce({}, bounds.data(), bounds.size(),
                                                comm::Type::kInt64, comm::Reduction::kMax));
  if (bounds[0] != -bounds[1]) ThrowIfError(RowsDifferInSize());
}

// Each rank marks its own rows with its number and their order. One all-reduce between the hosts
// then tells all ranks where every row is, however the batch was cut up.
void BatchExchange::LocateRows() {
  comm::Communicator& hosts = context_->host_world();
  const int64_t rows = batches_[0].global_rows;
  places_.assign(rows, 0);
  int64_t mark = hosts.rank() * rows;
  for (const Batch& batch : batches_) {
    for (int64_t row = 0; row < batch.share.size(); ++row) {
      places_[batch.positions ? (*batch.positions)[row] : batch.share.begin + row] = ++mark;
    }
  }
  ThrowIfError(
      hosts.AllReduce({}, places_.data(), rows, comm::Type::kInt64, comm::Reduction::kSum));
  TORCH_CHECK(std::ranges::count(places_, 0) == 0, "an exchange needs all rows of the batch");
  std::vector<int64_t> counts(hosts.size());
  for (int64_t& place : places_) ++counts[--place / rows];
  shares_ = Consecutive(counts);
  for (int64_t& place : places_) place = shares_[place / rows].begin + place % rows;
}

at::Tensor BatchExchange::Gather() {
  LocateRows();
  const at::Tensor own = (terms_.size() == 1 ? terms_[0] : at::cat(terms_)).contiguous();
  terms_.clear();
  at::Tensor all = own;
  if (context_->world().size() > 1) {
    std::vector<int64_t> shape = own.sizes().vec();
    shape[0] = std::ssize(places_);
    all = own.new_empty(shape);
    const int64_t row_bytes = static_cast<int64_t>(all.nbytes()) / shape[0];
    ThrowIfError(context_->world().AllGather(context_->device().stream(), own.data_ptr(),
                                             all.data_ptr(), Scaled(shares_, row_bytes)));
  }
  return FromRows(Reordered(all, places_));
}

at::Tensor BatchExchange::Reordered(const at::Tensor& rows,
                                    const std::vector<int64_t>& order) const {
  if (std::ranges::is_sorted(order)) return rows;
  return rows.index_select(0, context_->device().Upload(order));
}

void BatchExchange::AllReduce(const at::Tensor& x, comm::Reduction reduction) const {
  if (context_->world().size() == 1) return;
  ThrowIfError(context_->world().AllReduce(context_->device().stream(), x.data_ptr(), x.numel(),
                                           ReducibleTypeOf(x), reduction));
}

}  // namespace gradmesh::rank

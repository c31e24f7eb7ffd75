#include "worker/rank/ops/row_builder.h"

#include <numeric>

#include "ATen/TensorOperators.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/empty.h"
#include "common/base/box.h"

namespace gradmesh::rank {
namespace {

using kernels::RowProgram;

// Each dimension that counts items has this size in Places.
constexpr int64_t kSampleItems = 3;

// A place is (register * kPlaceUnit + item) * kPlaceUnit + offset.
constexpr int64_t kPlaceUnit = 1 << 20;

int RegisterOf(int64_t place) { return static_cast<int>(place / kPlaceUnit / kPlaceUnit); }

std::vector<int64_t> Leading(size_t count) {
  std::vector<int64_t> dimensions(count);
  std::iota(dimensions.begin(), dimensions.end(), 0);
  return dimensions;
}

int64_t ItemCount(const Places& x) {
  int64_t items = 1;
  for (const int64_t d : x.item_dimensions) items *= x.places.size(d);
  return items;
}

at::Tensor WithItemsFirst(const Places& x) {
  return x.places.movedim(x.item_dimensions, Leading(x.item_dimensions.size()));
}

// Returns the runs that read `places`, for each register that they lie in.
std::map<int, std::vector<RowProgram::Run>> RunsOf(const std::vector<int64_t>& places) {
  std::map<int, std::vector<RowProgram::Run>> runs;
  for (int32_t to = 0; to < std::ssize(places);) {
    const bool repeats = to + 1 < std::ssize(places) && places[to + 1] == places[to];
    int32_t count = 1;
    while (to + count < std::ssize(places) &&
           places[to + count] == places[to] + (repeats ? 0 : count)) {
      ++count;
    }
    runs[RegisterOf(places[to])].push_back(
        {static_cast<int32_t>(places[to] % kPlaceUnit), to, count, repeats || count == 1});
    to += count;
  }
  return runs;
}

}  // namespace

std::vector<int64_t> RowBuilder::ShapeOf(const v1::Value& value) {
  std::vector<int64_t> shape;
  for (const v1::Dimension& dimension : value.shape()) {
    shape.push_back(dimension.symbol().empty() ? dimension.size() : kSampleItems);
  }
  return shape;
}

std::vector<int64_t> RowBuilder::ItemDimensionsOf(const v1::Value& value) {
  std::vector<int64_t> dimensions = Leading(value.shape_size());
  std::erase_if(dimensions, [&](int64_t d) { return value.shape(d).symbol().empty(); });
  return dimensions;
}

Places RowBuilder::AddInput(const v1::Value& value) {
  ++program_.input_count;
  const Places like = {at::empty(ShapeOf(value), at::kLong), ItemDimensionsOf(value)};
  return PlacesOf(AddRegister(like), like);
}

Places RowBuilder::Add(Instruction instruction, const Places& like) {
  instruction.result = AddRegister(like);
  return PlacesOf(program_.instructions.emplace_back(std::move(instruction)).result, like);
}

// A sum is the transpose of the copy that would broadcast it.
Places RowBuilder::AddSum(const Places& x, at::IntArrayRef dimensions) {
  const int terms = Gather(x);
  Places sum = Add({.op = RowProgram::Op::kSum, .a = terms},
                   {x.places.sum(dimensions, /*keepdim=*/true), x.item_dimensions});
  if (ItemCount(sum) != ItemCount(x)) throw NotARowProgram();
  program_.instructions.back().runs =
      RunsOf(PlacesInItem({sum.places.expand_as(x.places), x.item_dimensions})).begin()->second;
  return sum;
}

int RowBuilder::Gather(const Places& x) {
  const std::optional<int> found = Find(x);
  if (found && !program_.registers[*found].is_shared) return *found;
  const auto [entry, is_new] = gathered_.try_emplace(PlacesInItem(x));
  if (!is_new) return entry->second;
  entry->second = static_cast<int>(program_.registers.size());
  program_.registers.push_back({std::ssize(entry->first)});
  for (auto& [source, runs] : RunsOf(entry->first)) {
    program_.instructions.push_back({.op = RowProgram::Op::kCopy,
                                     .result = entry->second,
                                     .a = source,
                                     .runs = std::move(runs)});
  }
  return entry->second;
}

std::optional<int> RowBuilder::Find(const Places& x) const {
  const std::vector<int64_t> places = PlacesInItem(x);
  const int index = RegisterOf(places[0]);
  if (program_.registers[index].width != std::ssize(places)) return std::nullopt;
  for (int64_t i = 0; i < std::ssize(places); ++i) {
    if (places[i] != index * kPlaceUnit * kPlaceUnit + i) return std::nullopt;
  }
  return index;
}

int RowBuilder::AddRegister(const Places& like) {
  const int64_t width = like.places.numel() / ItemCount(like);
  if (width < 1 || width >= kPlaceUnit) throw NotARowProgram();
  program_.registers.push_back({width, like.item_dimensions.empty()});
  return static_cast<int>(program_.registers.size()) - 1;
}

Places RowBuilder::PlacesOf(int index, const Places& like) const {
  const at::Tensor items = (at::arange(ItemCount(like)) + index * kPlaceUnit) * kPlaceUnit;
  const at::Tensor places = items.unsqueeze(1) + at::arange(program_.registers[index].width);
  return {places.view(WithItemsFirst(like).sizes())
              .movedim(Leading(like.item_dimensions.size()), like.item_dimensions),
          like.item_dimensions};
}

std::vector<int64_t> RowBuilder::PlacesInItem(const Places& x) const {
  const at::Tensor all = WithItemsFirst(x).contiguous();
  const int64_t* const places = all.const_data_ptr<int64_t>();
  const int64_t width = all.numel() / ItemCount(x);
  if (width == 0) throw NotARowProgram();
  for (int64_t i = 0; i < all.numel(); ++i) {
    const int64_t first = places[i % width];
    const int64_t item = program_.registers[RegisterOf(first)].is_shared ? 0 : i / width;
    if (first / kPlaceUnit % kPlaceUnit != 0 || places[i] != first + item * kPlaceUnit) {
      throw NotARowProgram();
    }
  }
  return {places, places + width};
}

}  // namespace gradmesh::rank

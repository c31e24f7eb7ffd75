#include "worker/kernels/cpu/convolution.h"

#include <omp.h>
#include <algorithm>
#include <vector>

#include <numeric>
#include <span>
#include "absl/functional/function_ref.h"
#include "common/base/box.h"
#include "worker/kernels/cpu/parallel.h"
#include "worker/kernels/cpu/product.h"

namespace gradmesh::kernels {
namespace {

// A task computes a strip of this many channels, from blocks of channels whose weights fit in the
// cache.
constexpr int64_t kStrip = 64;
constexpr int64_t kBlock = 128;

// A tap of the window joins a pixel of the input to one of the output.
struct Link {
  int64_t tap;
  int64_t input;
  int64_t output;
};

// Returns the links that miss the padding, grouped by their input or their output pixel.
std::vector<std::vector<Link>> LinksBy(int64_t Link::* pixel, const Convolution& shape) {
  const auto& [down, across] = shape.axes;
  const auto links_along = [](const Convolution::Axis& axis) {
    std::vector<Link> links;
    for (int64_t output = 0; output < axis.output; ++output) {
      for (int64_t tap = 0; tap < axis.window; ++tap) {
        const int64_t input = output * axis.stride + tap * axis.dilation - axis.padding;
        if (input >= 0 && input < axis.input) links.push_back({tap, input, output});
      }
    }
    return links;
  };
  std::vector<std::vector<Link>> groups(pixel == &Link::input ? down.input * across.input
                                                              : down.output * across.output);
  const std::vector<Link> columns = links_along(across);
  for (const Link& row : links_along(down)) {
    for (const Link& column : columns) {
      const Link link = {row.tap * across.window + column.tap,
                         row.input * across.input + column.input,
                         row.output * across.output + column.output};
      groups[link.*pixel].push_back(link);
    }
  }
  return groups;
}

Range PartAt(int64_t first, int64_t size, int64_t total) {
  return {first, std::min(first + size, total)};
}

// Returns into how many parts each strip is cut, so that all threads get equal work.
int64_t PartsOfStrips(int64_t strips, int64_t most) {
  const int64_t threads = omp_get_max_threads();
  return std::min(most, strips >= 4 * threads ? 1 : threads / std::gcd(strips, threads));
}

// An image with the pixel of each link that belongs to it.
template <typename Float>
struct Image {
  Float* data;
  int64_t channels;
  int64_t Link::* pixel;
};

// Computes each pixel of `to` from the pixels of `from` that are linked to it. `pack` writes the
// weights between a block of `from` and a strip of `to` as [taps, kBlock, kStrip].
void SumLinkedPixels(const Convolution& shape, Image<const float> from, Image<float> to,
                     const float* bias, absl::FunctionRef<void(Range, Range, float*)> pack) {
  const std::vector<std::vector<Link>> groups = LinksBy(to.pixel, shape);
  const int64_t strips = CeilDiv(to.channels, kStrip);
  const int64_t parts = PartsOfStrips(strips, std::ssize(groups));
  RunTasks(strips * parts, [&](int64_t task) {
    const Range strip = PartAt(task / parts * kStrip, kStrip, to.channels);
    const Range pixels = EvenShare(std::ssize(groups), parts, task % parts);
    float* const packed = ThreadBuffer(shape.taps() * kBlock * kStrip);
    std::vector<SmallProduct::Term> terms;
    for (int64_t first = 0; first < from.channels; first += kBlock) {
      const Range block = PartAt(first, kBlock, from.channels);
      pack(block, strip, packed);
      for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
        terms.clear();
        for (const Link& link : groups[pixel]) {
          terms.push_back({from.data + link.*from.pixel * shape.rows * from.channels + first,
                           packed + link.tap * kBlock * kStrip});
        }
        float* const sums = to.data + pixel * shape.rows * to.channels + strip.begin;
        const float* const start = bias == nullptr ? nullptr : bias + strip.begin;
        Multiply({.rows = shape.rows,
                  .columns = strip.size(),
                  .depth = block.size(),
                  .a_row_stride = from.channels,
                  .b_stride = kStrip,
                  .c = sums,
                  .c_stride = to.channels,
                  .start = first > 0 ? sums : start,
                  .start_stride = first > 0 ? to.channels : 0},
                 terms);
      }
    }
  });
}

// Adds to `sums`, which is [taps, outputs, kStrip], the weights' gradients from these pixels.
void AddPixels(const Convolution& shape, std::span<const std::vector<Link>> pixels, const float* x,
               const float* of_y, Range inputs, Range outputs, float* sums) {
  std::vector<SmallProduct::Term> terms;
  for (int64_t tap = 0; tap < shape.taps(); ++tap, sums += outputs.size() * kStrip) {
    terms.clear();
    for (const std::vector<Link>& links : pixels) {
      const auto link = std::ranges::find(links, tap, &Link::tap);
      if (link == links.end()) continue;
      terms.push_back({of_y + link->output * shape.rows * shape.outputs + outputs.begin,
                       x + link->input * shape.rows * shape.inputs + inputs.begin});
    }
    if (terms.empty()) continue;
    Multiply({.rows = outputs.size(),
              .columns = inputs.size(),
              .depth = shape.rows,
              .a_row_stride = 1,
              .a_depth_stride = shape.outputs,
              .b_stride = shape.inputs,
              .c = sums,
              .c_stride = kStrip,
              .start = sums,
              .start_stride = kStrip},
             terms);
  }
}

}  // namespace

void Convolve(const Convolution& shape, const float* x, const float* weights, const float* bias,
              float* y) {
  const int64_t taps = shape.taps();
  std::vector<int64_t> places(kBlock * taps);
  for (int64_t i = 0; i < std::ssize(places); ++i) {
    places[i] = (i % taps * kBlock + i / taps) * kStrip;
  }
  const auto pack = [&](Range inputs, Range outputs, float* packed) {
    Transpose(weights + (outputs.begin * shape.inputs + inputs.begin) * taps, outputs.size(),
              inputs.size() * taps, shape.inputs * taps,
              [&](int64_t column) { return packed + places[column]; });
  };
  SumLinkedPixels(shape, {x, shape.inputs, &Link::input}, {y, shape.outputs, &Link::output}, bias,
                  pack);
}

void ConvolveBackward(const Convolution& shape, const float* of_y, const float* weights,
                      float* of_x) {
  const int64_t taps = shape.taps();
  const auto pack = [&](Range outputs, Range inputs, float* packed) {
    for (int64_t i = 0; i < outputs.size(); ++i) {
      Transpose(weights + ((outputs.begin + i) * shape.inputs + inputs.begin) * taps, inputs.size(),
                taps, taps, [&](int64_t tap) { return packed + (tap * kBlock + i) * kStrip; });
    }
  };
  SumLinkedPixels(shape, {of_y, shape.outputs, &Link::output}, {of_x, shape.inputs, &Link::input},
                  nullptr, pack);
}

void ConvolveForWeights(const Convolution& shape, const float* x, const float* of_y,
                        float* of_weights) {
  // The pixels of one pass have about this many rows, whose strips fit in the L1 cache.
  constexpr int64_t kRowsAtOnce = 128;
  const std::vector<std::vector<Link>> groups = LinksBy(&Link::output, shape);
  const int64_t pixels_at_once = CeilDiv(kRowsAtOnce, shape.rows);
  const int64_t taps = shape.taps();
  const int64_t strips = CeilDiv(shape.inputs, kStrip);
  const int64_t parts =
      std::max(CeilDiv(shape.outputs, kStrip), PartsOfStrips(strips, shape.outputs));
  RunTasks(strips * parts, [&](int64_t task) {
    const Range inputs = PartAt(task % strips * kStrip, kStrip, shape.inputs);
    const Range outputs = EvenShare(shape.outputs, parts, task / strips);
    const int64_t tap_floats = outputs.size() * kStrip;
    float* const sums = ThreadBuffer(taps * tap_floats);
    std::fill_n(sums, taps * tap_floats, 0);
    for (int64_t first = 0; first < std::ssize(groups); first += pixels_at_once) {
      const Range pixels = PartAt(first, pixels_at_once, std::ssize(groups));
      AddPixels(shape, std::span(groups).subspan(first, pixels.size()), x, of_y, inputs, outputs,
                sums);
    }
    for (int64_t i = 0; i < outputs.size(); ++i) {
      TransposeTo(of_weights + ((outputs.begin + i) * shape.inputs + inputs.begin) * taps,
                  sums + i * kStrip, taps, inputs.size(), tap_floats);
    }
  });
}

}  // namespace gradmesh::kernels

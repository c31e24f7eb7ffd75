// A vector of floats with the operations of a float. Include this inside HWY_NAMESPACE.

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Tag());

struct Floats {
  HWY_INLINE Floats(hn::Vec<Tag> lanes) : lanes(lanes) {}  // NOLINT(google-explicit-constructor)
  HWY_INLINE Floats(float all)
      : lanes(hn::Set(Tag(), all)) {}  // NOLINT(google-explicit-constructor)

  hn::Vec<Tag> lanes;
};

HWY_INLINE Floats operator+(Floats a, Floats b) { return hn::Add(a.lanes, b.lanes); }
HWY_INLINE Floats operator-(Floats a, Floats b) { return hn::Sub(a.lanes, b.lanes); }
HWY_INLINE Floats operator*(Floats a, Floats b) { return hn::Mul(a.lanes, b.lanes); }
HWY_INLINE Floats operator/(Floats a, Floats b) { return hn::Div(a.lanes, b.lanes); }
HWY_INLINE Floats Sqrt(Floats a) { return hn::Sqrt(a.lanes); }
HWY_INLINE Floats Pow(Floats a, float power) {
  HWY_ALIGN float lanes[kLanes];
  hn::Store(a.lanes, Tag(), lanes);
  for (float& lane : lanes) lane = std::pow(lane, power);
  return hn::Load(Tag(), lanes);
}
HWY_INLINE Floats Min(Floats a, Floats b) { return hn::Min(a.lanes, b.lanes); }
HWY_INLINE Floats Max(Floats a, Floats b) { return hn::Max(a.lanes, b.lanes); }
HWY_INLINE Floats Sign(Floats a) {
  return hn::IfThenZeroElse(hn::Eq(a.lanes, hn::Zero(Tag())),
                            hn::CopySignToAbs(hn::Set(Tag(), 1.0f), a.lanes));
}
HWY_INLINE double SumOfLanes(Floats a) { return hn::ReduceSum(Tag(), a.lanes); }

// Whole and Part load and store a full vector, or only its first `count` lanes. The lanes beyond a
// Part read as zero.
struct Whole {
  HWY_INLINE Floats Load(const float* from) const { return hn::LoadU(Tag(), from); }
  HWY_INLINE void Store(Floats value, float* to) const { hn::StoreU(value.lanes, Tag(), to); }

  static constexpr int64_t count = kLanes;  // NOLINT(readability-identifier-naming): as in Part.
};

struct Part {
  HWY_INLINE Floats Load(const float* from) const { return hn::LoadN(Tag(), from, count); }
  HWY_INLINE void Store(Floats value, float* to) const {
    hn::StoreN(value.lanes, Tag(), to, count);
  }

  int64_t count;
};

// Calls visit(offset, Whole or Part) for the vectors that cover `count` floats.
template <typename Visit>
HWY_INLINE void ForEachVector(int64_t count, Visit visit) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) visit(offset, Whole());
  if (offset < count) visit(offset, Part{count - offset});
}

// An embedding table's rows are read in scattered order, so the kernels prefetch this many rows
// ahead.
constexpr int64_t kPrefetchDistance = 16;

HWY_INLINE void PrefetchRow(const float* row, int64_t width) {
  constexpr int64_t kLineFloats = 16;
  constexpr int64_t kMostFloats = 128;
  for (int64_t i = 0; i < width && i < kMostFloats; i += kLineFloats) __builtin_prefetch(row + i);
}

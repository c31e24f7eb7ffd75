// The functions of vectors that several kernels share. Include this after floats.inc.

HWY_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) {
  return hn::MulAdd(a.lanes, b.lanes, c.lanes);
}
HWY_INLINE Floats Abs(Floats a) { return hn::Abs(a.lanes); }
HWY_INLINE float LargestLane(Floats a) { return hn::ReduceMax(Tag(), a.lanes); }

// These two choose lane by lane. A NaN counts as positive, and as not zero.
HWY_INLINE Floats IfPositive(Floats x, Floats then, Floats otherwise) {
  return hn::IfThenElse(hn::Le(x.lanes, hn::Zero(Tag())), otherwise.lanes, then.lanes);
}
HWY_INLINE Floats IfZero(Floats x, Floats then, Floats otherwise) {
  return hn::IfThenElse(hn::Eq(x.lanes, hn::Zero(Tag())), then.lanes, otherwise.lanes);
}

// Returns `x` with `rest` in the lanes from `count` on.
HWY_INLINE Floats FirstLanes(Floats x, int64_t count, float rest) {
  return hn::IfThenElse(hn::FirstN(Tag(), count), x.lanes, hn::Set(Tag(), rest));
}

// Highway's functions turn a NaN into a number, which would hide a training that has diverged.
HWY_INLINE Floats KeepingNan(Floats x, Floats result) {
  return hn::IfThenElse(hn::IsNaN(x.lanes), x.lanes, result.lanes);
}

HWY_INLINE Floats Exp(Floats x) {
  constexpr float kOverflowing = 89;
  return KeepingNan(x, hn::Exp(Tag(), Min(x, kOverflowing).lanes));
}

HWY_INLINE Floats Sigmoid(Floats x) { return 1.0f / (1.0f + Exp(0.0f - x)); }

HWY_INLINE Floats Tanh(Floats x) { return KeepingNan(x, hn::Tanh(Tag(), x.lanes)); }

// Returns the largest of `count` floats, of which there must be at least one.
HWY_INLINE float LargestOf(const float* values, int64_t count) {
  Floats largest = -INFINITY;
  ForEachVector(count, [&](int64_t at, auto lanes) {
    largest = Max(largest, FirstLanes(lanes.Load(values + at), lanes.count, -INFINITY));
  });
  return LargestLane(largest);
}

// Writes exp(from - shift) to `to`, which may be `from`, and returns the sum.
HWY_INLINE float Exponentiate(const float* from, int64_t count, float shift, float* to) {
  Floats sum = 0.0f;
  ForEachVector(count, [&](int64_t at, auto lanes) {
    const Floats power = Exp(lanes.Load(from + at) - shift);
    lanes.Store(power, to + at);
    sum = sum + FirstLanes(power, lanes.count, 0);
  });
  return static_cast<float>(SumOfLanes(sum));
}

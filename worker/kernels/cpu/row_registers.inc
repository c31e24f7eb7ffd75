// Reads and writes the registers of a row program. Include this after functions.inc.

// Writes term(offset, lanes) to `count` floats.
template <typename Term>
HWY_INLINE void Write(float* to, int64_t count, Term term) {
  ForEachVector(count, [=](int64_t at, auto lanes) { lanes.Store(term(at, lanes), to + at); });
}

template <typename Term>
HWY_INLINE void Accumulate(float* to, int64_t count, Term term) {
  Write(to, count, [=](int64_t at, auto lanes) { return lanes.Load(to + at) + term(at, lanes); });
}

template <typename Term>
HWY_INLINE float SumOver(int64_t count, Term term) {
  Floats sum = 0.0f;
  ForEachVector(count, [&](int64_t at, auto lanes) { sum = sum + term(at, lanes); });
  return static_cast<float>(SumOfLanes(sum));
}

// Returns the term that reads these floats.
HWY_INLINE auto At(const float* from) {
  return [from](int64_t at, auto lanes) { return lanes.Load(from + at); };
}

// Adds a term to all of a register's gradient, if it needs one.
template <typename Term>
HWY_INLINE void AddGradient(RowTile::Register& memory, Term term) {
  if (memory.gradient == nullptr) return;
  if (std::exchange(memory.has_gradient, true)) {
    Accumulate(memory.gradient, memory.floats, term);
  } else {
    Write(memory.gradient, memory.floats, term);
  }
}

// Returns a register's gradient for terms that are added to parts of it, or null if it needs none.
HWY_INLINE float* GradientSums(RowTile::Register& memory) {
  if (memory.gradient != nullptr && !std::exchange(memory.has_gradient, true)) {
    std::fill_n(memory.gradient, memory.floats, 0);
  }
  return memory.gradient;
}

// Rounds to the nearest bfloat16, and ties to even.
HWY_INLINE Floats Rounded(Floats x) {
  const hn::RebindToUnsigned<Tag> words;
  const auto bits = hn::BitCast(words, x.lanes);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  const auto sum = hn::Add(bits, hn::Add(odd, hn::Set(words, 0x7fff)));
  return KeepingNan(x, hn::BitCast(Tag(), hn::And(sum, hn::Set(words, 0xffff0000))));
}

// Returns the term that reads a tensor's values or gradient in bfloat16.
HWY_INLINE auto AtBFloat16(const void* tensor, int64_t first) {
  return [from = static_cast<const uint16_t*>(tensor) + first](int64_t at, auto lanes) {
    const auto halves = hn::LoadN(hn::Rebind<uint16_t, Tag>(), from + at, lanes.count);
    const auto words = hn::PromoteTo(hn::RebindToUnsigned<Tag>(), halves);
    return Floats(hn::BitCast(Tag(), hn::ShiftLeft<16>(words)));
  };
}

HWY_INLINE void WriteBFloat16(const float* from, int64_t count, void* tensor, int64_t first) {
  const hn::Rebind<uint16_t, Tag> halves;
  ForEachVector(count, [=](int64_t at, auto lanes) {
    const auto words =
        hn::BitCast(hn::RebindToUnsigned<Tag>(), Rounded(lanes.Load(from + at)).lanes);
    hn::StoreN(hn::TruncateTo(halves, hn::ShiftRight<16>(words)), halves,
               static_cast<uint16_t*>(tensor) + first + at, lanes.count);
  });
}

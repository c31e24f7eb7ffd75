// The shuffle of an epoch's rows. Any rank can compute any part of it from the key alone.

#ifndef GRADMESH_WORKER_DATA_PERMUTATION_H_
#define GRADMESH_WORKER_DATA_PERMUTATION_H_

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "common/base/random.h"

namespace gradmesh::data {

// A pseudorandom permutation of 0 to size - 1 that needs no table. It is a Feistel network over the
// next power of two, applied again while its result is too large (cycle walking).
class Permutation {
 public:
  Permutation(int64_t size, uint64_t key) : size_(size) {
    // A narrower network would favour some orders.
    constexpr int kFewestBits = 8;
    const int bits = std::max<int>(kFewestBits, std::bit_width(static_cast<uint64_t>(size - 1)));
    low_bits_ = bits / 2;
    low_mask_ = (uint64_t{1} << low_bits_) - 1;
    high_mask_ = (uint64_t{1} << (bits - low_bits_)) - 1;
    for (int round = 0; round < kRounds; ++round) keys_[round] = RandomBits(key, round);
  }

  // Replaces each position by the number that the permutation puts there. Each pass covers all the
  // pending positions, so that the processor can overlap their work.
  void Apply(std::span<int64_t> positions) const {
    std::vector<int64_t*> pending(positions.size());
    for (size_t i = 0; i < positions.size(); ++i) pending[i] = &positions[i];
    while (!pending.empty()) {
      size_t left = 0;
      for (int64_t* position : pending) {
        *position = Encrypt(*position);
        pending[left] = position;
        left += *position >= size_;
      }
      pending.resize(left);
    }
  }

 private:
  static constexpr int kRounds = 4;

  int64_t Encrypt(uint64_t number) const {
    uint64_t low = number & low_mask_;
    uint64_t high = number >> low_bits_;
    for (int round = 0; round < kRounds; round += 2) {
      low = (low + RandomBits(keys_[round], high)) & low_mask_;
      high = (high + RandomBits(keys_[round + 1], low)) & high_mask_;
    }
    return static_cast<int64_t>(high << low_bits_ | low);
  }

  int64_t size_;
  int low_bits_;
  uint64_t low_mask_;
  uint64_t high_mask_;
  uint64_t keys_[kRounds];
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PERMUTATION_H_

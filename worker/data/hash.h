// The non-cryptographic hashes (xxHash) that data preparation uses.

#ifndef GRADMESH_WORKER_DATA_HASH_H_
#define GRADMESH_WORKER_DATA_HASH_H_

#include <xxhash.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace gradmesh::data {

// Hashes a word. Trained models depend on it for their buckets, so it must never change.
inline uint64_t StableHash(std::string_view text) { return XXH64(text.data(), text.size(), 0); }

// Computes a 128-bit hash of a stream of bytes, faster than a disk can supply them. It tells
// contents apart, but does not resist forgery.
class Fingerprint {
 public:
  Fingerprint() { XXH3_128bits_reset(state_.get()); }

  void Add(std::string_view bytes) {
    XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  }
  // Adds the bytes with their length, so that the boundaries between parts affect the hash.
  void AddPart(std::string_view bytes) {
    Add(absl::StrFormat("%d:", bytes.size()));
    Add(bytes);
  }
  // Returns the hash as 32 hexadecimal digits.
  std::string Finish() const {
    const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
    return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
  }

 private:
  const std::unique_ptr<XXH3_state_t, XXH_errorcode (*)(XXH3_state_t*)> state_ = {
      XXH3_createState(), XXH3_freeState};
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_HASH_H_

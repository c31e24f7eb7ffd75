#ifndef GRADMESH_WORKER_DATA_HASH_H_
#define GRADMESH_WORKER_DATA_HASH_H_

#include <xxhash.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace gradmesh::data {

// Models depend on it, so it can never change.
inline uint64_t StableHash(std::string_view text) { return XXH64(text.data(), text.size(), 0); }

// Tells contents apart, faster than they can be read. It is no proof against forgery.
class Fingerprint {
 public:
  Fingerprint() { XXH3_128bits_reset(state_.get()); }

  void Add(std::string_view bytes) {
    XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  }
  // Where one ends and the next begins counts too.
  void AddPart(std::string_view bytes) {
    Add(absl::StrFormat("%d:", bytes.size()));
    Add(bytes);
  }
  // 32 hexadecimal digits.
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

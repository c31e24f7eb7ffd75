// Cryptographic hashing and randomness, from OpenSSL.

#ifndef GRADMESH_COMMON_SYSTEM_SECURITY_DIGEST_H_
#define GRADMESH_COMMON_SYSTEM_SECURITY_DIGEST_H_

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace gradmesh {

// Computes the SHA-256 of all the bytes that are added.
class Digest {
 public:
  Digest();

  Digest& Add(std::string_view bytes);
  // Returns the hash in lower-case hexadecimal. Call this only once.
  std::string Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// Returns this many cryptographically secure random bytes, in hexadecimal.
std::string RandomHex(int bytes);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_SECURITY_DIGEST_H_

#include "common/system/security/digest.h"

#include <openssl/evp.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include "absl/log/absl_check.h"
#include "absl/strings/escaping.h"

namespace gradmesh {

Digest::Digest() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  EVP_DigestInit(context_.get(), EVP_sha256());
}

Digest& Digest::Add(std::string_view bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Digest::Finish() {
  std::string bytes(SHA256_DIGEST_LENGTH, '\0');
  EVP_DigestFinal(context_.get(), reinterpret_cast<unsigned char*>(bytes.data()), nullptr);
  return absl::BytesToHexString(bytes);
}

std::string RandomHex(int bytes) {
  std::string random(bytes, '\0');
  ABSL_CHECK_EQ(RAND_bytes(reinterpret_cast<unsigned char*>(random.data()), bytes), 1);
  return absl::BytesToHexString(random);
}

}  // namespace gradmesh

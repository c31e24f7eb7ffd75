#ifndef GRADMESH_COMMON_SYSTEM_SECURITY_DIGEST_H_
#define GRADMESH_COMMON_SYSTEM_SECURITY_DIGEST_H_

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace gradmesh {

// SHA-256.
class Digest {
 public:
  Digest();

  Digest& Add(std::string_view bytes);
  // In lower-case hexadecimal.
  std::string Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// So many bytes that nobody can guess, in hexadecimal.
std::string RandomHex(int bytes);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_SECURITY_DIGEST_H_

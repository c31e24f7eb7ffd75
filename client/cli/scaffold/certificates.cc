#include "client/cli/scaffold/certificates.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/system/security/digest.h"
#include "re2/re2.h"

namespace gradmesh::cli {
namespace {

constexpr int kLifeDays = 3650;

template <auto kFree, typename T>
auto Own(T* object) {
  return std::unique_ptr<T, decltype(kFree)>(object, kFree);
}

std::string WriteToString(absl::FunctionRef<int(BIO*)> write) {
  const auto memory = Own<BIO_free>(BIO_new(BIO_s_mem()));
  char* text = nullptr;
  const int64_t size = write(memory.get()) == 1 ? BIO_get_mem_data(memory.get(), &text) : 0;
  return {text, text + size};
}

auto BioFromString(const std::string& text) {
  return Own<BIO_free>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

using Extensions = std::vector<std::pair<int, std::string>>;

// Creates a key and its certificate. With no `issuer`, the certificate is self-signed.
absl::StatusOr<KeyPair> Issue(const std::string& name, Extensions extensions, X509* issuer,
                              EVP_PKEY* issuer_key) {
  const auto key = Own<EVP_PKEY_free>(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"));
  const auto owned = Own<X509_free>(X509_new());
  const auto serial =
      Own<ASN1_INTEGER_free>(s2i_ASN1_INTEGER(nullptr, ("0x" + RandomHex(16)).c_str()));
  X509* const certificate = owned.get();
  if (issuer == nullptr) std::tie(issuer, issuer_key) = std::pair(certificate, key.get());
  // The certificate is valid from yesterday, for hosts whose clocks are behind.
  bool ok =
      key && certificate && serial && X509_set_version(certificate, X509_VERSION_3) &&
      X509_set_serialNumber(certificate, serial.get()) && X509_set_pubkey(certificate, key.get()) &&
      X509_time_adj_ex(X509_getm_notBefore(certificate), -1, 0, nullptr) &&
      X509_time_adj_ex(X509_getm_notAfter(certificate), kLifeDays, 0, nullptr) &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) &&
      X509_set_issuer_name(certificate, X509_get_subject_name(issuer));
  X509V3_CTX context = {};
  X509V3_set_ctx(&context, issuer, certificate, nullptr, nullptr, 0);
  extensions.emplace_back(NID_subject_key_identifier, "hash");
  extensions.emplace_back(NID_authority_key_identifier, "keyid:always");
  for (const auto& [kind, value] : extensions) {
    const auto extension = Own<X509_EXTENSION_free>(
        ok ? X509V3_EXT_conf_nid(nullptr, &context, kind, value.c_str()) : nullptr);
    ok = extension && X509_add_ext(certificate, extension.get(), -1);
  }
  if (!ok || X509_sign(certificate, issuer_key, EVP_sha256()) == 0) {
    return absl::InternalError(absl::StrCat("OpenSSL cannot make a certificate: ",
                                            ERR_error_string(ERR_get_error(), nullptr)));
  }
  return KeyPair{WriteToString([&](BIO* out) { return PEM_write_bio_X509(out, certificate); }),
                 WriteToString([&](BIO* out) {
                   return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr,
                                                   nullptr);
                 })};
}

absl::StatusOr<std::string> AlternativeName(const std::string& host) {
  in6_addr address = {};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1 ||
      inet_pton(AF_INET6, host.c_str(), &address) == 1) {
    return "IP:" + host;
  }
  if (RE2::FullMatch(host, "[A-Za-z0-9][A-Za-z0-9.-]{0,252}")) return "DNS:" + host;
  return BadInput("--host takes a DNS name or an IP address, with no port, but found ",
                  Quoted(host));
}

}  // namespace

absl::StatusOr<KeyPair> MakeAuthority() {
  return Issue("gradmesh CA " + RandomHex(4),
               {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                {NID_key_usage, "critical,keyCertSign,cRLSign"}},
               nullptr, nullptr);
}

absl::StatusOr<KeyPair> MakeCertificate(const KeyPair& authority, const std::string& name,
                                        const std::vector<std::string>& hosts) {
  Extensions extensions = {{NID_basic_constraints, "critical,CA:FALSE"},
                           {NID_key_usage, "critical,digitalSignature"},
                           {NID_ext_key_usage, hosts.empty() ? "clientAuth" : "serverAuth"}};
  std::vector<std::string> names;
  for (const std::string& host : hosts) {
    GM_ASSIGN_OR_RETURN(names.emplace_back(), AlternativeName(host));
  }
  if (!names.empty()) extensions.emplace_back(NID_subject_alt_name, absl::StrJoin(names, ","));
  const auto issuer = Own<X509_free>(
      PEM_read_bio_X509(BioFromString(authority.certificate).get(), nullptr, nullptr, nullptr));
  const auto key = Own<EVP_PKEY_free>(
      PEM_read_bio_PrivateKey(BioFromString(authority.key).get(), nullptr, nullptr, nullptr));
  if (!issuer || !key) return absl::InternalError("OpenSSL cannot read the CA that it has made");
  return Issue(name, std::move(extensions), issuer.get(), key.get());
}

}  // namespace gradmesh::cli

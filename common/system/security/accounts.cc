#include "common/system/security/accounts.h"

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/rules.h"
#include "common/job/timestamps.h"
#include "common/system/security/digest.h"
#include "re2/re2.h"

namespace gradmesh {

absl::Status CheckAccountName(std::string_view name) {
  static const LazyRE2 form = {"[a-z0-9][a-z0-9._-]{0,63}"};
  if (RE2::FullMatch(name, *form)) return absl::OkStatus();
  return BadInput(Quoted(name), " cannot name an account; use up to 64 of a-z, 0-9, \".\", \"_\" ",
                  "and \"-\", and start with a letter or a digit");
}

absl::Status ResolveAccount(v1::Account& account) {
  GM_RETURN_IF_ERROR(CheckAccountName(account.name()));
  return ApplyRules(account);
}

std::string AddToken(v1::Account& account) {
  v1::Account::Token& entry = *account.add_tokens();
  entry.set_id(RandomHex(6));
  std::string token = absl::StrCat("gm_", entry.id(), "_", RandomHex(32));
  entry.set_sha256(HashOfToken(token));
  *entry.mutable_create_time() = ToTimestamp(absl::Now());
  return token;
}

std::string HashOfToken(std::string_view token) { return Digest().Add(token).Finish(); }

}  // namespace gradmesh

#include "coordinator/auth/account_book.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/reflection.h"
#include "common/system/security/accounts.h"
#include "coordinator/erase.h"
#include "google/protobuf/util/json_util.h"

namespace gradmesh::coordinator {
namespace {

constexpr int64_t kLargestFile = 100'000'000;

v1::Account WithoutHashes(v1::Account account) {
  for (v1::Account::Token& token : *account.mutable_tokens()) token.clear_sha256();
  return account;
}

absl::StatusOr<v1::Accounts> Parse(const std::string& text) {
  v1::Accounts file;
  // The lenient pass recognises a later release's file, and the strict one refuses a misspelt key.
  for (const bool is_lenient : {true, false}) {
    google::protobuf::util::JsonParseOptions options;
    options.ignore_unknown_fields = is_lenient;
    file.Clear();
    GM_RETURN_IF_ERROR(google::protobuf::util::JsonStringToMessage(text, &file, options));
    GM_RETURN_IF_ERROR(CheckFormatVersion("file of accounts", file.version(), kAccountsVersion));
  }
  for (v1::Account& account : *file.mutable_accounts()) {
    const absl::Status status = ResolveAccount(account);
    GM_RETURN_IF_ERROR(
        Annotate(absl::StrCat(Quoted(account.name()), " ", FieldOf(status)), status));
  }
  return file;
}

}  // namespace

absl::StatusOr<std::unique_ptr<AccountBook>> AccountBook::Open(FileSystem& files,
                                                               std::string path) {
  std::unique_ptr<AccountBook> book(new AccountBook(files, std::move(path)));
  if (book->has_no_accounts()) return book;
  GM_ASSIGN_OR_RETURN(const std::string text,
                      AsBadInput(ReadFile(files, book->path_, kLargestFile)));
  const absl::StatusOr<v1::Accounts> file = Parse(text);
  GM_RETURN_IF_ERROR(Annotate(book->path_, file.status()));
  ByName accounts;
  for (const v1::Account& account : file->accounts()) {
    if (!accounts.emplace(account.name(), account).second) {
      return BadInput(book->path_, ": two accounts are named ", Quoted(account.name()));
    }
  }
  const absl::MutexLock lock(book->mutex_);
  book->Take(std::move(accounts));
  return book;
}

absl::StatusOr<v1::Account> AccountBook::Authenticate(std::string_view token,
                                                      std::string_view peer) const {
  v1::Account account;
  if (has_no_accounts()) {
    GM_RETURN_IF_ERROR(gate_.Check(peer));
    account.set_name("anonymous");
    account.set_role("admin");
    return account;
  }
  if (token.empty()) {
    return absl::UnauthenticatedError("this cluster needs a token, and none was given");
  }
  const std::string hash = HashOfToken(token);
  const absl::ReaderMutexLock lock(mutex_);
  const auto found = names_by_hash_.find(hash);
  if (found == names_by_hash_.end()) {
    return absl::UnauthenticatedError("the token is wrong, or has been revoked");
  }
  account = accounts_.at(found->second);
  account.clear_tokens();
  return account;
}

absl::StatusOr<std::vector<v1::Account>> AccountBook::List() const {
  GM_RETURN_IF_ERROR(CheckHasAccounts());
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<v1::Account> all;
  all.reserve(accounts_.size());
  for (const auto& [name, account] : accounts_) all.push_back(WithoutHashes(account));
  return all;
}

absl::StatusOr<v1::Account> AccountBook::Update(const v1::Account& changes) {
  if (!changes.tokens().empty()) {
    return BadInput("tokens change only through CreateToken and RevokeToken");
  }
  v1::Account updated;
  GM_RETURN_IF_ERROR(Change([&](ByName& accounts) {
    v1::Account& account = accounts[changes.name()];
    account.MergeFrom(changes);
    GM_RETURN_IF_ERROR(ResolveAccount(account));
    updated = WithoutHashes(account);
    return absl::OkStatus();
  }));
  return updated;
}

absl::StatusOr<v1::CreateTokenResponse> AccountBook::CreateToken(const std::string& name) {
  v1::CreateTokenResponse made;
  GM_RETURN_IF_ERROR(Change([&](ByName& accounts) {
    const auto found = accounts.find(name);
    if (found == accounts.end()) return absl::NotFoundError("there is no account " + Quoted(name));
    made.set_token(AddToken(found->second));
    made.set_id(found->second.tokens().rbegin()->id());
    return absl::OkStatus();
  }));
  return made;
}

absl::Status AccountBook::RevokeToken(const std::string& id) {
  return Change([&](ByName& accounts) {
    const auto is_it = [&](const v1::Account::Token& token) { return token.id() == id; };
    for (auto& [name, account] : accounts) {
      if (std::ranges::none_of(account.tokens(), is_it)) continue;
      EraseIf(*account.mutable_tokens(), is_it);
      return absl::OkStatus();
    }
    return absl::NotFoundError("no token has that id; gradmesh accounts lists them");
  });
}

absl::Status AccountBook::CheckHasAccounts() const {
  if (!has_no_accounts()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this cluster has no accounts; to set up a cluster with accounts, use gradmesh init");
}

absl::Status AccountBook::Change(absl::FunctionRef<absl::Status(ByName&)> change) {
  GM_RETURN_IF_ERROR(CheckHasAccounts());
  const absl::MutexLock changing(change_mutex_);
  absl::ReleasableMutexLock reading(mutex_);
  ByName changed = accounts_;
  reading.Release();
  GM_RETURN_IF_ERROR(change(changed));
  v1::Accounts file;
  file.set_version(kAccountsVersion);
  for (const auto& [name, account] : changed) *file.add_accounts() = account;
  if (std::ranges::none_of(file.accounts(), [](const v1::Account& each) {
        return IsAdmin(each) && !each.tokens().empty();
      })) {
    return absl::FailedPreconditionError(
        "that would leave no administrator with a token; make another first");
  }
  GM_RETURN_IF_ERROR(WriteFile(files_, path_, ToJson(file)));
  const absl::MutexLock lock(mutex_);
  Take(std::move(changed));
  return absl::OkStatus();
}

void AccountBook::Take(ByName accounts) {
  accounts_ = std::move(accounts);
  names_by_hash_.clear();
  for (const auto& [name, account] : accounts_) {
    for (const v1::Account::Token& token : account.tokens()) names_by_hash_[token.sha256()] = name;
  }
}

}  // namespace gradmesh::coordinator

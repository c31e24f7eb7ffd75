#include "client/cli/scaffold/secrets.h"

#include <sys/stat.h>

#include "client/cli/local/empty_folder.h"
#include "client/cli/scaffold/certificates.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/reflection.h"
#include "common/storage/file_system.h"
#include "common/system/security/accounts.h"
#include "common/system/security/roots.h"
#include "nlohmann/json.hpp"

namespace gradmesh::cli {
namespace {

constexpr char kWorkerName[] = "gradmesh-worker";
constexpr char kServerKeys[] = "certificate = \"certificate.pem\"\nkey = \"key.pem\"\n";

// Returns one line of TOML, which writes strings and lists of strings as JSON does.
std::string Setting(std::string_view key, const nlohmann::json& value) {
  return absl::StrCat(key, " = ", value.dump(), "\n");
}

absl::StatusOr<std::string> AddAccount(v1::Accounts& accounts, const std::string& role) {
  v1::Account& account = *accounts.add_accounts();
  account.set_name(role);
  account.set_role(role);
  GM_RETURN_IF_ERROR(ResolveAccount(account));
  return AddToken(account);
}

absl::StatusOr<std::string> Absolute(const std::string& path) {
  if (path.empty() || !IsUtf8(path)) {
    return BadInput("found the path ", Quoted(path), ", but it must be UTF-8 and not empty");
  }
  return AbsolutePath(path);
}

}  // namespace

absl::StatusOr<Secrets> NewClusterSecrets(const std::vector<std::string>& hosts,
                                          const std::string& storage,
                                          const std::vector<std::string>& roots) {
  GM_ASSIGN_OR_RETURN(const KeyPair authority, MakeAuthority());
  Secrets secrets = {{"ca.key", authority.key}};
  using Hosts = std::vector<std::string>;
  for (const auto& [folder, names] : {std::pair<std::string, Hosts>{"coordinator", hosts},
                                      {"worker", {kWorkerName}},
                                      {"prometheus", {}}}) {
    GM_ASSIGN_OR_RETURN(const KeyPair pair,
                        MakeCertificate(authority, "gradmesh " + folder, names));
    secrets[folder + "/ca.pem"] = authority.certificate;
    secrets[folder + "/certificate.pem"] = pair.certificate;
    secrets[folder + "/key.pem"] = pair.key;
  }

  v1::Accounts accounts;
  accounts.set_version(kAccountsVersion);
  const bool is_ipv6 = hosts[0].find(':') != std::string::npos;
  Endpoint endpoint = {absl::StrCat(is_ipv6 ? "[" + hosts[0] + "]" : hosts[0], ":7470"),
                       authority.certificate};
  GM_ASSIGN_OR_RETURN(endpoint.token, AddAccount(accounts, "admin"));
  for (auto& [name, contents] : ClientSecrets(endpoint)) {
    secrets["admin/" + name] = std::move(contents);
  }
  GM_ASSIGN_OR_RETURN(endpoint.token, AddAccount(accounts, "worker"));
  const Secrets of_worker = ClientSecrets(endpoint);
  secrets["worker/token"] = of_worker.at("token");
  secrets["worker/worker.toml"] = absl::StrCat(
      of_worker.at("client.toml"), Setting("metrics-listen", "0.0.0.0:7472"), kServerKeys);

  std::string& config = secrets["coordinator/coordinator.toml"];
  GM_RETURN_IF_ERROR(Annotate("--storage", CheckPath(storage)));
  GM_ASSIGN_OR_RETURN(const std::string storage_path, Absolute(storage));
  const std::string everywhere = is_ipv6 ? "[::]" : "0.0.0.0";
  config = absl::StrCat(Setting("storage", storage_path), Setting("listen", everywhere + ":7470"),
                        Setting("metrics-listen", everywhere + ":7471"),
                        Setting("accounts", "accounts.json"), Setting("ca", "ca.pem"), kServerKeys);
  // A bucket cannot hold the database, so it goes beside this file.
  if (IsUrl(storage_path)) config += Setting("database", "coordinator.db");
  std::vector<std::string> root_paths;
  for (const std::string& root : roots) {
    GM_RETURN_IF_ERROR(Annotate("--allow-root", CheckRoot(root)));
    GM_ASSIGN_OR_RETURN(root_paths.emplace_back(), Absolute(root));
  }
  if (!roots.empty()) config += Setting("allow-root", root_paths);
  secrets["coordinator/accounts.json"] = ToJson(accounts);
  return secrets;
}

Secrets ClientSecrets(const Endpoint& endpoint) {
  return {{"ca.pem", endpoint.ca},
          {"token", endpoint.token + "\n"},
          {"client.toml", absl::StrCat(Setting("coordinator", Printable(endpoint.address)),
                                       Setting("ca", "ca.pem"), Setting("token-file", "token"))}};
}

absl::Status WriteSecrets(const std::string& directory, const Secrets& secrets) {
  GM_RETURN_IF_ERROR(CheckIsNewOrEmpty(directory));
  umask(S_IRWXG | S_IRWXO);
  for (const auto& [name, contents] : secrets) {
    const std::string path = JoinPath(directory, name);
    GM_RETURN_IF_ERROR(LocalFileSystem().MakeDirectories(ParentOf(path)));
    GM_RETURN_IF_ERROR(WriteFile(LocalFileSystem(), path, contents));
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::cli

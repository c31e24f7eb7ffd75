// The commands that set up a cluster, and manage its workers, accounts and tokens.

#include <sys/stat.h>

#include <algorithm>
#include <iostream>

#include "absl/time/clock.h"
#include "client/cli/commands/commands.h"
#include "client/cli/display/listings.h"
#include "client/cli/display/reporting.h"
#include "client/cli/local/empty_folder.h"
#include "client/cli/scaffold/secrets.h"
#include "common/base/text.h"
#include "common/storage/file_system.h"
#include "common/system/rpc/rpc.h"

namespace gradmesh::cli {

absl::Status Init(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Secrets secrets,
                      NewClusterSecrets(arguments.hosts, arguments.storage, arguments.roots));
  GM_RETURN_IF_ERROR(WriteSecrets(arguments.out, secrets));
  const auto path = [&](std::string_view name) { return JoinPath(arguments.out, name); };
  std::cout << FormatTable(
                   {{"on " + arguments.hosts[0],
                     "gradmesh-coordinator --config " + path("coordinator/coordinator.toml")},
                    {"on each worker", "gradmesh-worker --config " + path("worker/worker.toml")},
                    {"as administrator", "export GRADMESH_CONFIG=" + path("admin/client.toml")},
                    {"for Prometheus", path("prometheus")},
                    {"keep private", path("ca.key")}})
            << "Copy to each host only the folder that it needs.\n";
  return absl::OkStatus();
}

absl::Status Workers(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  return Print(client.List(&Api::ListWorkers), arguments.json, FormatWorkers);
}

absl::Status Drain(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  v1::DrainWorkerRequest request;
  request.set_name(Printable(arguments.name));
  request.set_undo(arguments.undo);
  GM_RETURN_IF_ERROR(client.Call(&Api::DrainWorker, request).status());
  const auto is_busy = [&](const v1::Worker& worker) {
    return worker.name() == request.name() && worker.free_slots() < worker.slots();
  };
  for (; !arguments.undo; absl::SleepFor(absl::Milliseconds(200))) {
    GM_ASSIGN_OR_RETURN(const v1::ListWorkersResponse all, client.List(&Api::ListWorkers));
    if (std::ranges::none_of(all.workers(), is_busy)) break;
  }
  std::cout << "worker " << Quoted(request.name())
            << (arguments.undo ? " takes jobs again\n" : " is drained, and runs nothing\n");
  return absl::OkStatus();
}

absl::Status Backup(const Arguments& arguments) {
  GM_RETURN_IF_ERROR(CheckPath(arguments.out));
  GM_RETURN_IF_ERROR(CheckIsNewFile(arguments.out));
  GM_ASSIGN_OR_RETURN(const Endpoint endpoint, ReadEndpoint(arguments.coordinator));
  // This call explains a wrong address before any file is begun.
  GM_RETURN_IF_ERROR(Client(endpoint).Call(&Api::GetCluster).status());
  umask(S_IRWXG | S_IRWXO);
  GM_ASSIGN_OR_RETURN(const auto file,
                      AnyFileSystem().Create(AbsolutePath(arguments.out), /*expected_bytes=*/0));

  const std::unique_ptr<Api> stub = v1::Coordinator::NewStub(Connect(endpoint));
  grpc::ClientContext context;
  SetTimeout(context, absl::Hours(1));
  const auto reader = stub->BackUpDatabase(&context, {});
  absl::Status written;
  int64_t bytes = 0;
  for (v1::BackUpDatabaseResponse piece; written.ok() && reader->Read(&piece);) {
    written = file->Append(piece.data());
    bytes += std::ssize(piece.data());
  }
  if (!written.ok()) context.TryCancel();
  written.Update(FromGrpc(reader->Finish()));
  GM_RETURN_IF_ERROR(written);
  GM_RETURN_IF_ERROR(file->Commit());
  std::cout << "the backup, of " << FormatBytes(bytes) << ", is " << Printable(arguments.out)
            << '\n';
  return absl::OkStatus();
}

absl::Status Accounts(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  return Print(client.List(&Api::ListAccounts), arguments.json, FormatAccounts);
}

absl::Status Account(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  v1::UpdateAccountRequest request;
  v1::Account& account = *request.mutable_account();
  account.set_name(Printable(arguments.name));
  if (arguments.role) account.set_role(Printable(*arguments.role));
  if (arguments.share) account.set_share(*arguments.share);
  if (arguments.quota) account.set_quota(*arguments.quota);
  if (arguments.max_priority) account.set_max_priority(*arguments.max_priority);
  v1::ListAccountsResponse list;
  GM_ASSIGN_OR_RETURN(*list.add_accounts(), client.Call(&Api::UpdateAccount, request));
  std::cout << (arguments.json ? ToJson(list.accounts(0)) : FormatAccounts(list));
  return absl::OkStatus();
}

absl::Status Token(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(Endpoint endpoint, ReadEndpoint(arguments.coordinator));
  if (!arguments.out.empty()) GM_RETURN_IF_ERROR(CheckIsNewOrEmpty(arguments.out));
  v1::CreateTokenRequest request;
  request.set_account(Printable(arguments.name));
  GM_ASSIGN_OR_RETURN(const v1::CreateTokenResponse made,
                      Client(endpoint).Call(&Api::CreateToken, request));
  if (arguments.out.empty()) {
    std::cout << made.token() << '\n';
    return absl::OkStatus();
  }
  endpoint.token = made.token();
  GM_RETURN_IF_ERROR(WriteSecrets(arguments.out, ClientSecrets(endpoint)));
  std::cout << "token " << made.id() << " is in " << Printable(arguments.out)
            << "; its user copies that folder to ~/.config/gradmesh\n";
  return absl::OkStatus();
}

absl::Status Revoke(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  v1::RevokeTokenRequest request;
  request.set_id(Printable(arguments.name));
  GM_RETURN_IF_ERROR(client.Call(&Api::RevokeToken, request).status());
  std::cout << "token " << request.id() << " is revoked\n";
  return absl::OkStatus();
}

}  // namespace gradmesh::cli

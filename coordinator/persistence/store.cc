#include "coordinator/persistence/store.h"

#include <sqlite3.h>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"
#include "common/base/version.h"
#include "common/job/former_defaults.h"

namespace gradmesh::coordinator {
namespace {

class Statement {
 public:
  Statement(sqlite3* database, const char* sql) {
    prepared_ = sqlite3_prepare_v2(database, sql, -1, &statement_, nullptr);
  }
  Statement(const Statement&) = delete;
  Statement& operator=(const Statement&) = delete;
  ~Statement() { sqlite3_finalize(statement_); }

  sqlite3_stmt* get() const { return statement_; }
  int Step() const { return prepared_ == SQLITE_OK ? sqlite3_step(statement_) : prepared_; }

 private:
  sqlite3_stmt* statement_ = nullptr;
  int prepared_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::string& path) {
  std::unique_ptr<Store> store(new Store(path));
  GM_RETURN_IF_ERROR(store->Check(sqlite3_open(path.c_str(), &store->database_)));
  // With the file locked throughout, the write-ahead log needs no shared memory.
  GM_RETURN_IF_ERROR(store->Execute(
      "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"));
  GM_RETURN_IF_ERROR(store->Migrate());
  return store;
}

Store::~Store() { sqlite3_close(database_); }

absl::StatusOr<std::vector<v1::JobRecord>> Store::Load() {
  const absl::MutexLock lock(mutex_);
  const Statement select(database_, "SELECT id, record FROM jobs ORDER BY id");
  std::vector<v1::JobRecord> records;
  int code = SQLITE_OK;
  while ((code = select.Step()) == SQLITE_ROW) {
    const void* bytes = sqlite3_column_blob(select.get(), 1);
    if (!records.emplace_back().ParseFromArray(bytes, sqlite3_column_bytes(select.get(), 1))) {
      return absl::DataLossError(
          absl::StrCat(path_, ": job ", sqlite3_column_int64(select.get(), 0), " is damaged"));
    }
  }
  GM_RETURN_IF_ERROR(Check(code));
  return records;
}

absl::Status Store::Save(const std::vector<JobSnapshot>& jobs) {
  const absl::MutexLock lock(mutex_);
  GM_RETURN_IF_ERROR(Execute("BEGIN IMMEDIATE"));
  absl::Cleanup roll_back = [this] { Execute("ROLLBACK").IgnoreError(); };
  for (const JobSnapshot& job : jobs) GM_RETURN_IF_ERROR(Insert(job.WithProgram()));
  GM_RETURN_IF_ERROR(Execute("COMMIT"));
  std::move(roll_back).Cancel();
  return absl::OkStatus();
}

absl::Status Store::Remove(int64_t id) {
  const absl::MutexLock lock(mutex_);
  return Execute(absl::StrCat("DELETE FROM jobs WHERE id = ", id));
}

absl::StatusOr<int64_t> Store::LastId() {
  const absl::MutexLock lock(mutex_);
  const Statement select(database_,
                         "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'jobs'");
  GM_RETURN_IF_ERROR(Check(select.Step()));
  return sqlite3_column_int64(select.get(), 0);
}

absl::StatusOr<std::vector<std::string>> Store::DrainedWorkers() {
  const absl::MutexLock lock(mutex_);
  const Statement select(database_, "SELECT name FROM drained_workers");
  std::vector<std::string> names;
  int code = SQLITE_OK;
  while ((code = select.Step()) == SQLITE_ROW) {
    names.emplace_back(reinterpret_cast<const char*>(sqlite3_column_text(select.get(), 0)));
  }
  GM_RETURN_IF_ERROR(Check(code));
  return names;
}

absl::Status Store::SetDrained(const std::string& worker_name, bool is_drained) {
  const absl::MutexLock lock(mutex_);
  const Statement change(database_, is_drained ? "INSERT OR IGNORE INTO drained_workers VALUES (?)"
                                               : "DELETE FROM drained_workers WHERE name = ?");
  sqlite3_bind_text(change.get(), 1, worker_name.c_str(), -1, SQLITE_STATIC);
  return Check(change.Step());
}

absl::Status Store::Migrate() {
  GM_RETURN_IF_ERROR(Execute("BEGIN IMMEDIATE"));
  int version = 0;
  {
    const Statement query(database_, "PRAGMA user_version");
    GM_RETURN_IF_ERROR(Check(query.Step()));
    version = sqlite3_column_int(query.get(), 0);
  }
  GM_RETURN_IF_ERROR(Annotate(path_, CheckFormatVersion("database", version, kDatabaseVersion)));
  if (version < 1) {
    GM_RETURN_IF_ERROR(
        Execute("CREATE TABLE jobs (id INTEGER PRIMARY KEY AUTOINCREMENT, record BLOB NOT NULL);"
                "CREATE TABLE drained_workers (name TEXT PRIMARY KEY)"));
  }
  if (version < kDatabaseVersion) {
    GM_ASSIGN_OR_RETURN(std::vector<v1::JobRecord> records, Load());
    for (v1::JobRecord& record : records) {
      UpgradeStoredJob(version, *record.mutable_job()->mutable_spec());
      GM_RETURN_IF_ERROR(Insert(record));
    }
  }
  return Execute(absl::StrCat("PRAGMA user_version = ", kDatabaseVersion, "; COMMIT"));
}

absl::Status Store::Insert(const v1::JobRecord& record) {
  const std::string bytes = record.SerializeAsString();
  const Statement insert(database_, "INSERT OR REPLACE INTO jobs (id, record) VALUES (?, ?)");
  sqlite3_bind_int64(insert.get(), 1, record.job().id());
  sqlite3_bind_blob64(insert.get(), 2, bytes.data(), bytes.size(), SQLITE_STATIC);
  return Check(insert.Step());
}

absl::Status Store::Execute(const std::string& sql) {
  return Check(sqlite3_exec(database_, sql.c_str(), nullptr, nullptr, nullptr));
}

absl::Status Store::Check(int code) const {
  if (code == SQLITE_OK || code == SQLITE_ROW || code == SQLITE_DONE) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat(path_, ": ", sqlite3_errmsg(database_),
                   code == SQLITE_BUSY ? "; another coordinator is using it" : ""));
}

}  // namespace gradmesh::coordinator

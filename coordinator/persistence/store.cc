#include "coordinator/persistence/store.h"

#include <sqlite3.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/version.h"
#include "common/job/former_defaults.h"
#include "common/job/state.h"
#include "common/storage/checksums.h"

namespace gradmesh::coordinator {
namespace {

constexpr char kTablesOfVersion1[] = R"(
    CREATE TABLE jobs (id INTEGER PRIMARY KEY AUTOINCREMENT, record BLOB NOT NULL);
    CREATE TABLE drained_workers (name TEXT PRIMARY KEY);)";
// The sum of all checksums shows a row that is lost or outdated, as when a write-ahead log has been
// applied to another copy of its database.
constexpr char kTablesOfVersion3[] = R"(
    ALTER TABLE jobs ADD COLUMN checksum INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE unfinalized_jobs (id INTEGER PRIMARY KEY);
    CREATE TABLE cluster (storage_id TEXT, revision INTEGER, last_id INTEGER, checksum_sum INTEGER);
    INSERT INTO cluster VALUES ('', 0, 0, 0);)";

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
  // Calls `take` for each row, and returns the code that has ended them.
  int ForEachRow(absl::FunctionRef<void()> take) const {
    int code = SQLITE_OK;
    while ((code = Step()) == SQLITE_ROW) take();
    return code;
  }

  int64_t Integer(int column) const { return sqlite3_column_int64(statement_, column); }
  std::string_view Bytes(int column) const {
    const auto* start = static_cast<const char*>(sqlite3_column_blob(statement_, column));
    return {start, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
  }

 private:
  sqlite3_stmt* statement_ = nullptr;
  int prepared_;
};

}  // namespace

Store::~Store() {
  absl::ReleasableMutexLock lock(notes_mutex_);
  const bool has_notes = !finalized_.empty();
  lock.Release();
  if (has_notes) TryTransaction([](ClusterState&) { return absl::OkStatus(); }).IgnoreError();
  sqlite3_close(database_);
}

absl::StatusOr<Store::Contents> Store::Read() {
  Contents contents;
  // SQLite would create a missing file, and remove the write-ahead log of an empty one.
  std::error_code error;
  if (std::filesystem::file_size(path_, error) == 0 ||
      error == std::errc::no_such_file_or_directory) {
    return contents;
  }
  absl::Status status = Connect();
  if (status.ok()) status = ReadInto(contents);
  if (!absl::IsDataLoss(status)) GM_RETURN_IF_ERROR(status);
  contents.damage = status.message();
  return contents;
}

absl::Status Store::Start(Contents& contents, const std::set<int64_t>& changed) {
  if (database_ == nullptr) GM_RETURN_IF_ERROR(Connect());
  if (!reserve_path_.empty() && !reserve_) reserve_.emplace(reserve_path_);
  GM_RETURN_IF_ERROR(Execute("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"));
  sqlite3_db_config(database_, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0, nullptr);
  cluster_ = contents.cluster;
  const bool is_current = contents.version == kDatabaseVersion;
  if (!is_current || !changed.empty()) {
    GM_RETURN_IF_ERROR(Transact(/*kept=*/0, [&](ClusterState& cluster) {
      if (contents.version < 1) GM_RETURN_IF_ERROR(Execute(kTablesOfVersion1));
      if (contents.version < 3) GM_RETURN_IF_ERROR(Execute(kTablesOfVersion3));
      ++cluster.revision;
      for (auto& [id, record] : contents.records) {
        if (is_current && !changed.contains(id)) continue;
        record.set_revision(cluster.revision);
        GM_RETURN_IF_ERROR(Insert(record));
        if (HasEnded(record.job())) contents.unfinalized.insert(id);
      }
      GM_RETURN_IF_ERROR(WriteDrained(cluster.drained_workers));
      return Execute(absl::StrCat("PRAGMA user_version = ", kDatabaseVersion));
    }));
  }
  contents.cluster = cluster_;
  RefillReserve();
  return absl::OkStatus();
}

absl::Status Store::Save(std::vector<JobSnapshot> jobs) {
  const bool has_ended_job =
      std::ranges::any_of(jobs, [](const JobSnapshot& job) { return HasEnded(job.record.job()); });
  const absl::MutexLock lock(mutex_);
  GM_RETURN_IF_ERROR(Transact(/*kept=*/has_ended_job ? 0.5 : 1, [&](ClusterState& cluster) {
    ++cluster.revision;
    for (JobSnapshot& job : jobs) {
      job.record.set_revision(cluster.revision);
      cluster.last_id = std::max(cluster.last_id, job.record.job().id());
      GM_RETURN_IF_ERROR(Insert(job.WithProgram()));
    }
    return absl::OkStatus();
  }));
  if (copier_ != nullptr) copier_->Add(cluster_, std::move(jobs));
  return absl::OkStatus();
}

absl::Status Store::Remove(int64_t id) {
  // The copy goes first, because a copy with no row means that the database has lost a job.
  if (copier_ != nullptr) copier_->Remove(id);
  GM_RETURN_IF_ERROR(AwaitCopy(absl::Now() + absl::Seconds(5)));
  const absl::MutexLock lock(mutex_);
  return Transact(/*kept=*/0, [&](ClusterState& /*cluster*/) { return Delete(id); });
}

absl::Status Store::SetDrained(const std::string& worker_name, bool is_drained) {
  const absl::MutexLock lock(mutex_);
  GM_RETURN_IF_ERROR(Transact(/*kept=*/1, [&](ClusterState& cluster) {
    ++cluster.revision;
    cluster.drained_workers.erase(worker_name);
    if (is_drained) cluster.drained_workers.insert(worker_name);
    return WriteDrained(cluster.drained_workers);
  }));
  if (copier_ != nullptr) copier_->Add(cluster_, {});
  return absl::OkStatus();
}

void Store::NoteFinalized(int64_t id) {
  const absl::MutexLock lock(notes_mutex_);
  finalized_.insert(id);
}

absl::Status Store::AwaitCopy(absl::Time deadline) {
  return copier_ == nullptr ? absl::OkStatus() : copier_->Await(deadline);
}

absl::Status Store::WhileFreeingSpace(absl::FunctionRef<absl::Status()> work) {
  ++freeing_calls_;
  const absl::Cleanup done = [this] { --freeing_calls_; };
  return work();
}

void Store::RefillReserve() {
  // The caller comes back soon, and must not be held up by a database that hangs.
  if (!mutex_.try_lock()) return;
  if (reserve_) reserve_->Refill();
  mutex_.unlock();
}

absl::StatusOr<std::shared_ptr<const std::string_view>> Store::Serialize() {
  const absl::MutexLock lock(mutex_);
  sqlite3_int64 size = 0;
  unsigned char* bytes = sqlite3_serialize(database_, "main", &size, 0);
  if (bytes == nullptr) {
    return absl::ResourceExhaustedError(
        path_ + " cannot be read into memory for a backup; delete old jobs to make it smaller");
  }
  return std::shared_ptr<const std::string_view>(
      new std::string_view(reinterpret_cast<const char*>(bytes), size),
      [bytes](const std::string_view* view) {
        sqlite3_free(bytes);
        delete view;
      });
}

absl::Status Store::Connect() {
  GM_RETURN_IF_ERROR(Check(sqlite3_open(path_.c_str(), &database_)));
  // Until Start, closing must leave the files as they were found.
  sqlite3_db_config(database_, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
  // With the file locked throughout, the write-ahead log needs no shared memory.
  return Execute("PRAGMA locking_mode = EXCLUSIVE");
}

absl::Status Store::ReadInto(Contents& contents) {
  const Statement version(database_, "PRAGMA user_version");
  GM_RETURN_IF_ERROR(
      Check(version.ForEachRow([&] { contents.version = static_cast<int>(version.Integer(0)); })));
  GM_RETURN_IF_ERROR(
      Annotate(path_, CheckFormatVersion("database", contents.version, kDatabaseVersion)));
  if (contents.version == 0) return absl::OkStatus();

  ClusterState& cluster = contents.cluster;
  const bool has_checksums = contents.version >= 3;
  int64_t expected_sum = 0;
  const Statement state(
      database_, has_checksums ? "SELECT storage_id, revision, last_id, checksum_sum FROM cluster"
                               : "SELECT '', 0, seq, 0 FROM sqlite_sequence WHERE name = 'jobs'");
  GM_RETURN_IF_ERROR(Check(state.ForEachRow([&] {
    cluster = {std::string(state.Bytes(0)), state.Integer(1), state.Integer(2)};
    expected_sum = state.Integer(3);
  })));
  int64_t sum = 0;
  GM_RETURN_IF_ERROR(ReadJobs(contents, sum));
  if (sum != expected_sum) return absl::DataLossError("it has lost or outdated records");
  const Statement drained(database_, "SELECT name FROM drained_workers");
  GM_RETURN_IF_ERROR(
      Check(drained.ForEachRow([&] { cluster.drained_workers.emplace(drained.Bytes(0)); })));
  if (has_checksums) {
    const Statement ids(database_, "SELECT id FROM unfinalized_jobs");
    GM_RETURN_IF_ERROR(Check(ids.ForEachRow([&] { contents.unfinalized.insert(ids.Integer(0)); })));
  }
  std::string verdict;
  const Statement check(database_, "PRAGMA quick_check(1)");
  GM_RETURN_IF_ERROR(Check(check.ForEachRow([&] { verdict = check.Bytes(0); })));
  return verdict == "ok" ? absl::OkStatus() : absl::DataLossError("its pages are inconsistent");
}

absl::Status Store::ReadJobs(Contents& contents, int64_t& checksum_sum) {
  const bool has_checksums = contents.version >= 3;
  const Statement select(database_, has_checksums ? "SELECT id, record, checksum FROM jobs"
                                                  : "SELECT id, record, 0 FROM jobs");
  absl::Status status;
  GM_RETURN_IF_ERROR(Check(select.ForEachRow([&] {
    const int64_t id = select.Integer(0);
    const std::string_view bytes = select.Bytes(1);
    v1::JobRecord record;
    if ((has_checksums && ChecksumOf(bytes) != select.Integer(2)) ||
        !record.ParseFromString(bytes) || record.job().id() != id) {
      status.Update(absl::DataLossError(absl::StrCat("the record of job ", id, " is unreadable")));
      return;
    }
    checksum_sum += select.Integer(2);
    if (contents.version < kDatabaseVersion) {
      UpgradeStoredJob(contents.version, *record.mutable_job()->mutable_spec());
    }
    contents.records[id] = std::move(record);
  })));
  return status;
}

absl::Status Store::Transact(double kept, absl::FunctionRef<absl::Status(ClusterState&)> change) {
  while (true) {
    is_full_ = false;
    absl::Status status = TryTransaction(change);
    if (absl::IsDataLoss(status)) return Annotate(path_, status);
    if (status.ok() || !is_full_) return status;
    if (!reserve_ || !reserve_->Release(freeing_calls_ > 0 ? 0 : kept)) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the disk of ", path_, " is full; delete jobs or other files there"));
    }
  }
}

absl::Status Store::TryTransaction(absl::FunctionRef<absl::Status(ClusterState&)> change) {
  absl::ReleasableMutexLock reading(notes_mutex_);
  const std::set<int64_t> finalized = finalized_;
  reading.Release();

  GM_RETURN_IF_ERROR(Execute("BEGIN IMMEDIATE"));
  absl::Cleanup roll_back = [this] { Execute("ROLLBACK").IgnoreError(); };
  if (!finalized.empty()) {
    GM_RETURN_IF_ERROR(Execute(absl::StrCat("DELETE FROM unfinalized_jobs WHERE id IN (",
                                            absl::StrJoin(finalized, ","), ")")));
  }
  ClusterState cluster = cluster_;
  GM_RETURN_IF_ERROR(change(cluster));
  const Statement update(database_, "UPDATE cluster SET storage_id = ?, revision = ?, last_id = ?");
  sqlite3_bind_text(update.get(), 1, cluster.storage_id.c_str(), -1, SQLITE_STATIC);
  sqlite3_bind_int64(update.get(), 2, cluster.revision);
  sqlite3_bind_int64(update.get(), 3, cluster.last_id);
  GM_RETURN_IF_ERROR(Check(update.Step()));
  GM_RETURN_IF_ERROR(Execute("COMMIT"));
  std::move(roll_back).Cancel();

  cluster_ = cluster;
  const absl::MutexLock lock(notes_mutex_);
  for (const int64_t id : finalized) finalized_.erase(id);
  return absl::OkStatus();
}

absl::Status Store::Insert(const v1::JobRecord& record) {
  const int64_t id = record.job().id();
  GM_RETURN_IF_ERROR(Delete(id));
  const std::string bytes = record.SerializeAsString();
  const uint32_t checksum = ChecksumOf(bytes);
  const Statement insert(database_, "INSERT INTO jobs (id, record, checksum) VALUES (?, ?, ?)");
  sqlite3_bind_int64(insert.get(), 1, id);
  sqlite3_bind_blob64(insert.get(), 2, bytes.data(), bytes.size(), SQLITE_STATIC);
  sqlite3_bind_int64(insert.get(), 3, checksum);
  GM_RETURN_IF_ERROR(Check(insert.Step()));
  if (HasEnded(record.job())) {
    GM_RETURN_IF_ERROR(Execute(absl::StrCat("INSERT INTO unfinalized_jobs VALUES (", id, ")")));
  }
  return Execute(absl::StrCat("UPDATE cluster SET checksum_sum = checksum_sum + ", checksum));
}

absl::Status Store::Delete(int64_t id) {
  const std::string of_job = absl::StrCat(" WHERE id = ", id);
  return Execute(absl::StrCat(
      "UPDATE cluster SET checksum_sum = checksum_sum - coalesce((SELECT checksum FROM jobs",
      of_job, "), 0); DELETE FROM jobs", of_job, "; DELETE FROM unfinalized_jobs", of_job));
}

absl::Status Store::WriteDrained(const std::set<std::string>& names) {
  GM_RETURN_IF_ERROR(Execute("DELETE FROM drained_workers"));
  for (const std::string& name : names) {
    const Statement insert(database_, "INSERT INTO drained_workers VALUES (?)");
    sqlite3_bind_text(insert.get(), 1, name.c_str(), -1, SQLITE_STATIC);
    GM_RETURN_IF_ERROR(Check(insert.Step()));
  }
  return absl::OkStatus();
}

absl::Status Store::Execute(const std::string& sql) {
  return Check(sqlite3_exec(database_, sql.c_str(), nullptr, nullptr, nullptr));
}

absl::Status Store::Check(int code) {
  if (code == SQLITE_OK || code == SQLITE_ROW || code == SQLITE_DONE) return absl::OkStatus();
  // The statements are fixed, so a plain error means that the tables are not what they should be.
  if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR) {
    return absl::DataLossError(sqlite3_errmsg(database_));
  }
  const int error = code == SQLITE_IOERR ? sqlite3_system_errno(database_) : 0;
  is_full_ |= code == SQLITE_FULL || error == ENOSPC || error == EDQUOT;
  return absl::UnavailableError(
      absl::StrCat(path_, ": ", sqlite3_errmsg(database_),
                   code == SQLITE_BUSY ? "; another coordinator is using it" : ""));
}

}  // namespace gradmesh::coordinator

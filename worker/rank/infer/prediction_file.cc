#include "worker/rank/infer/prediction_file.h"

#include <charconv>

#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/job/media.h"
#include "common/job/prepared_manifest.h"
#include "common/storage/job_files.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::rank {

absl::StatusOr<PredictionFile> PredictionFile::Open(FileSystem& files, const v1::Task& task,
                                                    comm::Communicator& hosts) {
  PredictionFile self(hosts);
  if (hosts.rank() != 0) return self;
  const std::string output = JoinPath(task.directory(), job_files::kPredictions);
  GM_ASSIGN_OR_RETURN(self.file_, files.Create(output, /*expected_bytes=*/0));
  const v1::DataSummary& data = task.train().data();
  if (HasMedia(data)) {
    GM_ASSIGN_OR_RETURN(
        const std::string names,
        ReadPreparedFile(files, data.directory(),
                         data::FeatureFileName("", data::kTrain, data::kFileNames)));
    self.file_names_ = absl::StrSplit(names, '\n');
  }
  if (data.bad_rows() == 0) return self;
  GM_ASSIGN_OR_RETURN(const std::string gaps,
                      ReadPreparedFile(files, data.directory(),
                                       data::FeatureFileName("", data::kTrain, data::kGaps)));
  self.gaps_.resize(gaps.size() / sizeof(int64_t));
  gaps.copy(reinterpret_cast<char*>(self.gaps_.data()), self.gaps_.size() * sizeof(int64_t));
  return self;
}

void PredictionFile::Add(int64_t row, std::string_view line) {
  absl::StrAppend(&pending_, row, " ", line, "\n");
}

absl::Status PredictionFile::Flush(Range rows) {
  GM_ASSIGN_OR_RETURN(const std::string all, Gather());
  if (file_ == nullptr) return absl::OkStatus();
  std::vector<std::string_view> lines(rows.size());
  for (const std::string_view entry : absl::StrSplit(all, '\n', absl::SkipEmpty())) {
    int64_t row = 0;
    const char* const space = std::from_chars(entry.begin(), entry.end(), row).ptr;
    lines.at(row - rows.begin) = {space + 1, entry.end()};
  }
  std::string text;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    AddGapsBefore(row, text);
    std::string_view line = lines[row - rows.begin];
    if (row < std::ssize(file_names_) && !file_names_[row].empty()) {
      line.remove_prefix(1);
      absl::StrAppend(&text, R"({"file": )", file_names_[row], line == "}" ? "" : ", ");
    }
    absl::StrAppend(&text, line, "\n");
  }
  return file_->Append(text);
}

absl::Status PredictionFile::Finish() {
  if (file_ == nullptr) return absl::OkStatus();
  std::string text;
  AddGapsBefore(INT64_MAX, text);
  GM_RETURN_IF_ERROR(file_->Append(text));
  return file_->Commit();
}

absl::StatusOr<std::string> PredictionFile::Gather() {
  std::vector<int64_t> sizes(hosts_->size());
  sizes[hosts_->rank()] = std::ssize(pending_);
  GM_RETURN_IF_ERROR(hosts_->AllReduce({}, sizes.data(), std::ssize(sizes), comm::Type::kInt64,
                                       comm::Reduction::kSum));
  std::vector<Range> to(sizes.size());
  to[0].end = std::ssize(pending_);
  std::vector<Range> from(sizes.size());
  int64_t total = 0;
  for (size_t rank = 0; hosts_->rank() == 0 && rank < sizes.size(); ++rank) {
    from[rank] = {total, total + sizes[rank]};
    total += sizes[rank];
  }
  std::string all(total, '\0');
  GM_RETURN_IF_ERROR(hosts_->AllToAll({}, pending_.data(), to, all.data(), from));
  pending_.clear();
  return all;
}

void PredictionFile::AddGapsBefore(int64_t row, std::string& text) {
  for (; next_gap_ < gaps_.size() && gaps_[next_gap_] <= row; ++next_gap_) text += "null\n";
}

}  // namespace gradmesh::rank

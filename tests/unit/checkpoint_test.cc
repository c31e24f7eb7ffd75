#include <numeric>

#include "common/base/version.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/reader.h"
#include "common/job/batch_schedule.h"
#include "coordinator/persistence/job_folder.h"
#include "tests/doubles/crashing_file_system.h"
#include "tests/unit/support.h"

namespace gradmesh::checkpoint {
namespace {

using absl::StatusCode;

// Each element holds its position, and the step.
std::vector<float> ValuesOf(const std::vector<int64_t>& shape, const Box& box, int64_t step) {
  std::vector<float> values;
  values.reserve(box.elements());
  const Runs runs(shape, box);
  for (int64_t i = 0; i < box.elements(); ++i) {
    values.push_back(
        static_cast<float>(runs.Start(i / runs.length()) + i % runs.length() + 1000 * step));
  }
  return values;
}

// Two ranks and a coordinator that save one tensor, and one line of metrics for each step.
class Saving {
 public:
  explicit Saving(std::vector<int64_t> shape = {3, 4, 5}) : shape_(std::move(shape)) {
    CHECK_OK(files.MakeDirectories("/job"));
    CHECK_OK(files.SyncDirectory("/"));
  }

  absl::StatusOr<v1::CheckpointManifest> Write(int64_t step) {
    v1::CheckpointManifest manifest;
    manifest.set_version(kCheckpointVersion);
    manifest.mutable_state()->mutable_position()->set_step(step);
    manifest.mutable_state()->set_records(step);
    const std::string draft = DirectoryOf("/job/attempts/1", step);
    for (const int rank : {0, 1}) {
      std::vector<Piece> pieces;
      for (const Box& box :
           BoxesOf(Box::Whole(shape_), rank == 0 ? Range{0, 27} : Range{27, Product(shape_)})) {
        pieces.push_back({"t", "F32", shape_, box});
      }
      std::vector<float> values;
      const auto read = [&](size_t piece, Range bytes) -> absl::StatusOr<std::string_view> {
        values = ValuesOf(shape_, pieces[piece].box, step);
        return std::string_view(reinterpret_cast<char*>(values.data()) + bytes.begin, bytes.size());
      };
      GM_ASSIGN_OR_RETURN(*manifest.add_files(), WriteShard(files, draft, rank, pieces, read));
    }
    GM_ASSIGN_OR_RETURN(*manifest.add_files(), WritePlainFile(files, draft, "note", "text"));
    return manifest;
  }

  absl::Status Commit(const v1::CheckpointManifest& manifest) {
    v1::AttemptReport report;
    report.set_first_record(manifest.state().records() - 1);
    report.add_records()->mutable_step();
    GM_RETURN_IF_ERROR(folder_.AddRecords(report).status());
    return folder_.Commit(1, manifest).status();
  }

  absl::Status Save(int64_t step) {
    GM_ASSIGN_OR_RETURN(const v1::CheckpointManifest manifest, Write(step));
    return Commit(manifest);
  }

  absl::Status Check(int64_t step, const Box& box) {
    GM_ASSIGN_OR_RETURN(Reader reader, Reader::Open(files, DirectoryOf("/job", step)));
    std::vector<float> values(box.elements());
    GM_RETURN_IF_ERROR(reader.Read("t", "F32", box, reinterpret_cast<char*>(values.data())));
    return values == ValuesOf(shape_, box, step) ? absl::OkStatus()
                                                 : absl::InternalError("wrong values");
  }

  // Every checkpoint that is listed must be whole, with its metrics. Returns their steps.
  std::vector<int64_t> WholeSteps() {
    std::vector<int64_t> steps;
    const std::vector<v1::Checkpoint> listed = List(files, "/job", /*thorough=*/true).value();
    for (const v1::Checkpoint& checkpoint : listed) {
      EXPECT_EQ(checkpoint.damage(), "");
      EXPECT_THAT(Check(checkpoint.step(), Box::Whole(shape_)), IsOk());
      EXPECT_GE(std::ranges::count(ReadFile(files, "/job/metrics.jsonl", 9999).value_or(""), '\n'),
                checkpoint.step());
      steps.push_back(checkpoint.step());
    }
    return steps;
  }

  void FlipBit(const std::string& name, int64_t offset, int bit = 0) {
    const auto file = files.Edit(JoinPath(DirectoryOf("/job", 1), name)).value();
    char byte = 0;
    CHECK_OK(file->ReadAt(offset, {&byte, 1}));
    CHECK_OK(file->WriteAt(offset, std::string(1, static_cast<char>(byte ^ (1 << bit)))));
  }

  doubles::CrashingFileSystem files;

 private:
  const std::vector<int64_t> shape_;
  coordinator::JobFolder folder_{files, "/job"};
};

TEST(Checkpoint, ACrashAtAnyCallLeavesTheOldOneOrTheNewOneWhole) {
  int64_t call = 0;
  for (bool has_fired = true; has_fired; ++call) {
    for (uint64_t luck = 0; luck < 8; ++luck) {
      SCOPED_TRACE(absl::StrCat("call ", call, ", luck ", luck));
      Saving saving;
      ASSERT_THAT(saving.Save(1), IsOk());
      saving.files.FailCall(call, /*for_good=*/true);
      const bool is_committed = saving.Save(2).ok();
      if (is_committed) Remove(saving.files, DirectoryOf("/job", 1)).IgnoreError();
      has_fired = saving.files.has_failed();
      saving.files.Crash(luck);
      ASSERT_THAT(saving.WholeSteps(), testing::Contains(is_committed ? 2 : 1));
      if (!has_fired) {
        EXPECT_THAT(saving.WholeSteps(), ElementsAre(2));
      }
    }
  }
  EXPECT_GT(call, 40);
}

TEST(Checkpoint, AnyCallThatFailsOnceIsReportedAndARetrySucceeds) {
  for (int64_t call = 0;; ++call) {
    SCOPED_TRACE(absl::StrCat("call ", call));
    Saving saving;
    saving.files.FailCall(call, /*for_good=*/false);
    absl::StatusOr<v1::CheckpointManifest> manifest = saving.Write(1);
    const bool is_saved = manifest.ok() && saving.Commit(*manifest).ok();
    ASSERT_NE(is_saved, saving.files.has_failed());
    if (is_saved) break;
    if (!manifest.ok()) manifest = saving.Write(1);
    ASSERT_THAT(saving.Commit(manifest.value()), IsOk());
    saving.files.Crash(/*luck=*/0);
    ASSERT_THAT(saving.WholeSteps(), ElementsAre(1));
  }
}

TEST(Checkpoint, ADraftThatLacksAFileIsNotCommitted) {
  Saving saving;
  const v1::CheckpointManifest manifest = saving.Write(1).value();
  CHECK_OK(saving.files.RemoveAll(DirectoryOf("/job/attempts/1", 1) + "/note"));
  EXPECT_THAT(saving.Commit(manifest), FailsWith(StatusCode::kDataLoss, "note is missing"));
  EXPECT_THAT(saving.WholeSteps(), IsEmpty());
}

TEST(Checkpoint, AnyBoxReadsBack) {
  Saving saving;
  ASSERT_THAT(saving.Save(1), IsOk());
  for (const Box& box : {Box{{0, 1, 2}, {3, 2, 1}}, Box{{1, 0, 0}, {1, 4, 5}},
                         Box{{1, 1, 1}, {2, 3, 3}}, Box{{0, 0, 0}, {0, 4, 5}}}) {
    EXPECT_THAT(saving.Check(1, box), IsOk());
  }
  EXPECT_THAT(saving.Check(1, {{2, 0, 0}, {2, 4, 5}}),
              FailsWith(StatusCode::kDataLoss, "lacks a part"));
}

TEST(Checkpoint, EveryChangedBitIsFound) {
  Saving saving;
  ASSERT_THAT(saving.Save(1), IsOk());
  const std::vector<std::string> names = saving.files.List(DirectoryOf("/job", 1)).value();
  for (const std::string& name : names) {
    const int64_t size =
        std::ssize(ReadFile(saving.files, JoinPath(DirectoryOf("/job", 1), name), 99'999).value());
    for (int64_t offset = 0; offset < size; offset += 3) {
      saving.FlipBit(name, offset);
      ASSERT_NE(List(saving.files, "/job", /*thorough=*/true).value().at(0).damage(), "")
          << name << " " << offset;
      saving.FlipBit(name, offset);
    }
  }
  EXPECT_THAT(saving.WholeSteps(), ElementsAre(1));
}

TEST(Checkpoint, AChangedBitOfTheVersionIsDamageAndNotALaterRelease) {
  Saving saving;
  ASSERT_THAT(saving.Save(1), IsOk());
  const std::string name = "manifest.json";
  const std::string text =
      ReadFile(saving.files, JoinPath(DirectoryOf("/job", 1), name), 99'999).value();
  const auto offset = static_cast<int64_t>(text.find_first_of("0123456789", text.find("version")));
  for (int bit = 0; bit < 8; ++bit) {
    saving.FlipBit(name, offset, bit);
    EXPECT_THAT(ReadManifest(saving.files, DirectoryOf("/job", 1)).status(),
                FailsWith(StatusCode::kDataLoss, "checksum"))
        << bit;
    saving.FlipBit(name, offset, bit);
  }
}

TEST(Checkpoint, OnlyTheBlocksOfABoxAreRead) {
  Saving saving({3, kBlockBytes / 4});
  ASSERT_THAT(saving.Save(1), IsOk());
  saving.FlipBit("rank-1.safetensors", 2 * kBlockBytes + 9999);
  EXPECT_THAT(saving.Check(1, {{0, 0}, {1, kBlockBytes / 4}}), IsOk());
  EXPECT_THAT(saving.Check(1, {{2, 0}, {1, kBlockBytes / 4}}),
              FailsWith(StatusCode::kDataLoss, "block 2"));
}

TEST(Boxes, AnyRangeOfABoxIsTiledInOrder) {
  const std::vector<int64_t> shape = {4, 5, 6};
  const Box box = {{1, 2, 1}, {3, 2, 4}};
  const std::vector<float> all = ValuesOf(shape, box, 0);
  for (int64_t begin = 0; begin <= box.elements(); ++begin) {
    for (int64_t end = begin; end <= box.elements(); ++end) {
      std::vector<float> tiled;
      const std::vector<Box> parts = BoxesOf(box, {begin, end});
      for (const Box& part : parts) {
        std::ranges::copy(ValuesOf(shape, part, 0), std::back_inserter(tiled));
      }
      ASSERT_EQ(tiled, std::vector(all.begin() + begin, all.begin() + end));
      ASSERT_LE(parts.size(), 5);
    }
  }
}

TEST(BatchSchedule, AnotherBatchSizeFinishesTheEpochFromTheSameRow) {
  const v1::DataSummary data = SmallData().data();
  const BatchSchedule first(SmallJob(), data);
  EXPECT_EQ(first.last_step(), 6);
  const BatchSchedule second(SmallJob({{"train.batch_size", "4"}}), data, first.After(2));
  std::vector<std::pair<int64_t, int64_t>> positions;
  for (int64_t step = 2; step <= 5; ++step) {
    positions.emplace_back(second.After(step).epochs(), second.After(step).rows());
  }
  EXPECT_THAT(positions,
              ElementsAre(std::pair(0, 20), std::pair(0, 24), std::pair(1, 0), std::pair(1, 4)));
  EXPECT_EQ(second.last_step(), 2 + 2 + 7);
  EXPECT_EQ(BatchSchedule(SmallJob(), data, first.After(6)).last_step(), 6);
  EXPECT_LT(BatchSchedule(SmallJob(), data, first.After(7)).last_step(), 7);
}

}  // namespace

}  // namespace gradmesh::checkpoint

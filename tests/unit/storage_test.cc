#include <filesystem>

#include "common/job/job_file_system.h"
#include "common/storage/safetensors.h"
#include "common/system/process/scratch_directory.h"
#include "tests/unit/support.h"

namespace gradmesh {
namespace {

class Safetensors : public testing::Test {
 protected:
  absl::Status Read(std::string_view header, size_t data_bytes) {
    const uint64_t length = header.size();
    CHECK_OK(file_->Resize(0));
    CHECK_OK(
        file_->WriteAt(0, absl::StrCat(std::string_view(reinterpret_cast<const char*>(&length), 8),
                                       header, std::string(data_bytes, 'x'))));
    return safetensors::ReadIndex(*file_).status();
  }

  const std::unique_ptr<ScratchDirectory> scratch_ = ScratchDirectory::Create().value();
  const std::unique_ptr<MutableFile> file_ =
      LocalFileSystem().Edit(JoinPath(scratch_->path(), "w")).value();
};

TEST_F(Safetensors, ASliceReadsBack) {
  safetensors::Index index = {{"w", {"U8", {2, 3}}}};
  ASSERT_THAT(file_->WriteAt(0, safetensors::LayOut(index) + "abcdef"), IsOk());
  std::string row(3, ' ');
  ASSERT_THAT(
      ReadSlice(*file_, safetensors::ReadIndex(*file_)->at("w"), {{1, 0}, {1, 3}}, row.data()),
      IsOk());
  EXPECT_EQ(row, "def");
}

TEST_F(Safetensors, EveryChangedBitOfAWrittenFileIsFound) {
  const std::string path = JoinPath(scratch_->path(), "model");
  auto writer =
      safetensors::FileWriter::Create(LocalFileSystem(), path, {{"w", {"U8", {2, 3}}}}, {}).value();
  ASSERT_THAT(writer.Append("abcdef"), IsOk());
  ASSERT_THAT(writer.Commit(), IsOk());
  const std::string whole = ReadFile(LocalFileSystem(), path, 1000).value();
  ASSERT_THAT(file_->WriteAt(0, whole), IsOk());
  ASSERT_THAT(safetensors::VerifyChecksum(*file_), IsOk());

  for (size_t bit = 0; bit < 8 * whole.size(); ++bit) {
    std::string changed = whole;
    changed[bit / 8] ^= static_cast<char>(1 << bit % 8);
    ASSERT_THAT(file_->WriteAt(0, changed), IsOk());
    if (!safetensors::VerifyChecksum(*file_).ok()) continue;
    // A change may pass only if it leaves the tensor as it was, as one in the checksum's key does.
    const safetensors::Entry entry = safetensors::ReadIndex(*file_).value().at("w");
    EXPECT_EQ(entry.type + changed.substr(entry.offset, 6), "U8abcdef") << bit;
  }
}

TEST_F(Safetensors, RefusesHeadersThatDoNotFitTheFile) {
  constexpr std::string_view kGood =
      R"({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})";
  EXPECT_THAT(Read(kGood, 8), IsOk());
  EXPECT_THAT(Read(kGood, 7).message(), HasSubstr("cut short"));
  EXPECT_THAT(Read("[]", 0).message(), HasSubstr("not a safetensors file"));
  EXPECT_THAT(
      Read(R"({"w": {"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]}})", 8).message(),
      HasSubstr("needs a dtype"));
  EXPECT_THAT(
      Read(R"({"w": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})",
           0)
          .message(),
      HasSubstr("do not fit"));
}

TEST(JobFileSystem, NoLinkOrDotLeadsOutOfAJobsFolders) {
  const std::unique_ptr<ScratchDirectory> scratch = ScratchDirectory::Create().value();
  const auto at = [&](std::string_view name) { return JoinPath(scratch->path(), name); };
  for (const char* folder : {"root/storage/own", "root/storage/other", "root-2"}) {
    CHECK_OK(LocalFileSystem().MakeDirectories(at(folder)));
    CHECK_OK(WriteFile(LocalFileSystem(), JoinPath(at(folder), "file"), folder));
  }
  std::filesystem::create_symlink(at("root/storage/other"), at("root/storage/own/link"));
  v1::FileAccess access;
  access.set_is_confined(true);
  access.add_readable(at("root"));
  access.add_hidden(at("root/storage"));
  // As a user's own root would be, if they made it a link.
  access.add_readable(at("root/storage/own/link"));
  access.add_writable(at("root/storage/own"));
  (*access.mutable_uploads())["/laptop/a.csv"] = at("root-2/file");
  const std::unique_ptr<FileSystem> files = JobFileSystem(LocalFileSystem(), access);
  const auto is_refused = FailsWith(absl::StatusCode::kPermissionDenied, "leads outside");

  for (const char* name :
       {"root/storage/other/file", "root/storage/own/link/file", "root/../root-2/file",
        "root/storage/own/../other/file", "root/storage/own/link/new", "root-2/missing"}) {
    EXPECT_THAT(ReadFile(*files, at(name), 100).status(), is_refused) << name;
    EXPECT_THAT(WriteFile(*files, at(name), ""), is_refused) << name;
    EXPECT_THAT(files->RemoveAll(at(name)), is_refused) << name;
    EXPECT_THAT(files->Move(at("root/storage/own/file"), at(name)), is_refused) << name;
    EXPECT_FALSE(files->Exists(at(name)).value()) << name;
  }
  EXPECT_THAT(WriteFile(*files, at("root/new"), ""), is_refused);
  EXPECT_THAT(WriteFile(*files, at("root/storage/own/new"), ""), IsOk());
  EXPECT_THAT(files->Glob(at("root/storage/*/file")).value(),
              ElementsAre(at("root/storage/own/file")));
  EXPECT_THAT(files->Glob(at("root/storage/*/../own/file")).value(), IsEmpty());
  EXPECT_THAT(files->Glob("/laptop/*.csv").value(), ElementsAre("/laptop/a.csv"));
  EXPECT_EQ(ReadFile(*files, "/laptop/b/../a.csv", 100).value(), "root-2");
}

}  // namespace
}  // namespace gradmesh

#include "common/process/scratch_directory.h"
#include "common/storage/safetensors.h"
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
  const std::unique_ptr<File> file_ =
      LocalFileSystem().Open(JoinPath(scratch_->path(), "w"), FileSystem::Mode::kWrite).value();
};

TEST_F(Safetensors, SlicesWrittenByColumnsReadBackByRows) {
  safetensors::Index index = {{"w", {"U8", {2, 3}}}};
  ASSERT_THAT(file_->WriteAt(0, safetensors::LayOut(index)), IsOk());
  ASSERT_THAT(WriteSlice(*file_, index["w"], {{0, 2}, {2, 1}}, "cf"), IsOk());
  ASSERT_THAT(WriteSlice(*file_, index["w"], {{0, 0}, {2, 2}}, "abde"), IsOk());
  std::string row(3, ' ');
  ASSERT_THAT(
      ReadSlice(*file_, safetensors::ReadIndex(*file_)->at("w"), {{1, 0}, {1, 3}}, row.data()),
      IsOk());
  EXPECT_EQ(row, "def");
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

}  // namespace
}  // namespace gradmesh

#include "worker/data/formats/small_blocks.h"

#include <algorithm>

#include "common/base/status.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kRowsInSmallBlock = 16;

class SmallBlockSource final : public RowSource {
 public:
  explicit SmallBlockSource(std::unique_ptr<RowSource> source) : source_(std::move(source)) {
    facts_ = source_->facts();
  }

  absl::StatusOr<Parser> Next() override {
    while (whole_ == nullptr || next_row_ == whole_->block.rows()) {
      share_before_ = source_->share_read();
      GM_ASSIGN_OR_RETURN(Parser parser, source_->Next());
      if (parser == nullptr) return nullptr;
      whole_ = std::make_shared<WholeBlock>(std::move(parser), source_->facts());
      next_row_ = 0;
      GM_RETURN_IF_ERROR(whole_->parser(whole_->block));
    }
    const int64_t first = next_row_;
    next_row_ = std::min(first + kRowsInSmallBlock, whole_->block.rows());
    return [whole = whole_, first, end = next_row_](RowBlock& block) {
      for (int64_t row = first; row < end; ++row) block.AddRowOf(whole->block, row);
      return absl::OkStatus();
    };
  }

  double share_read() const override {
    const int64_t rows = whole_ == nullptr ? 0 : whole_->block.rows();
    const double part = rows == 0 ? 1 : static_cast<double>(next_row_) / static_cast<double>(rows);
    return share_before_ + part * (source_->share_read() - share_before_);
  }

 private:
  // The cells of the small blocks point into both members.
  struct WholeBlock {
    WholeBlock(Parser parser, const FileFacts& file) : parser(std::move(parser)), block(file) {}

    Parser parser;
    RowBlock block;
  };

  const std::unique_ptr<RowSource> source_;
  std::shared_ptr<WholeBlock> whole_;
  int64_t next_row_ = 0;
  double share_before_ = 0;
};

}  // namespace

std::unique_ptr<RowSource> InSmallBlocks(std::unique_ptr<RowSource> source) {
  return std::make_unique<SmallBlockSource>(std::move(source));
}

}  // namespace gradmesh::data

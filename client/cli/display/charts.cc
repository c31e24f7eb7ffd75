#include "client/cli/display/charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/display/listings.h"
#include "common/base/text.h"

namespace gradmesh::cli {
namespace {

constexpr int64_t kMostBins = 2048;
constexpr int kAxisColumns = 11;

// Returns the bit of a dot in a Unicode Braille character, which is 2 dots wide and 4 high.
int DotBit(int x, int y) { return y == 3 ? 0x40 << x : 1 << (3 * x + y); }

std::string Braille(int dots) {
  if (dots == 0) return " ";
  return {'\xe2', static_cast<char>(0xa0 | dots >> 6), static_cast<char>(0x80 | (dots & 0x3f))};
}

// The characters of a bar for the phases data, compute, exchange and update.
constexpr std::array kMarks = {'d', '#', 'x', 'u'};

// Returns the mean milliseconds per step of each phase, in the order of kMarks.
std::array<double, 4> MillisecondsOf(const v1::RankActivity& rank) {
  const double scale = 1000.0 / std::max<int64_t>(1, rank.steps());
  return {scale * rank.data_seconds(), scale * rank.compute_seconds(),
          scale * rank.exchange_seconds(), scale * rank.update_seconds()};
}

double Total(const std::array<double, 4>& parts) {
  return std::accumulate(parts.begin(), parts.end(), 0.0);
}

}  // namespace

void LossCurve::Add(int64_t step, double loss) {
  if (step < 1 || !std::isfinite(loss)) return;
  for (; (step - 1) / steps_in_bin_ >= kMostBins; steps_in_bin_ *= 2) {
    std::vector<Bin> merged((bins_.size() + 1) / 2);
    for (size_t i = 0; i < bins_.size(); ++i) {
      merged[i / 2].sum += bins_[i].sum;
      merged[i / 2].count += bins_[i].count;
    }
    bins_ = std::move(merged);
  }
  const size_t bin = (step - 1) / steps_in_bin_;
  bins_.resize(std::max(bins_.size(), bin + 1));
  bins_[bin].sum += loss;
  ++bins_[bin].count;
  last_step_ = step;
}

std::string LossCurve::Draw(int columns, int rows) const {
  if (bins_.empty()) return "";
  const int width = std::max(10, columns - kAxisColumns);
  std::vector<double> means(2L * width, NAN);
  double low = INFINITY;
  double high = -low;
  for (size_t x = 0; x < means.size(); ++x) {
    const size_t first = x * bins_.size() / means.size();
    Bin all;
    for (size_t i = first; i < std::max(first + 1, (x + 1) * bins_.size() / means.size()); ++i) {
      all = {all.sum + bins_[i].sum, all.count + bins_[i].count};
    }
    if (all.count == 0) continue;
    means[x] = all.sum / all.count;
    low = std::min(low, means[x]);
    high = std::max(high, means[x]);
  }
  std::vector cells(rows, std::vector<int>(width));
  int before = -1;
  for (int x = 0; x < 2 * width; ++x) {
    if (std::isnan(means[x])) continue;
    const int y =
        high > low
            ? static_cast<int>(std::lround((high - means[x]) / (high - low) * (4 * rows - 1)))
            : 2 * rows;
    const int from = before < 0 ? y : before;
    for (int dot = std::min(from, y); dot <= std::max(from, y); ++dot) {
      cells[dot / 4][x / 2] |= DotBit(x % 2, dot % 4);
    }
    before = y;
  }
  std::string picture;
  for (int row = 0; row < rows; ++row) {
    const std::string mark = row == 0          ? absl::StrFormat("%.3g", high)
                             : row == rows - 1 ? absl::StrFormat("%.3g", low)
                             : row == rows / 2 ? "loss"
                                               : "";
    absl::StrAppendFormat(&picture, "%*s |", kAxisColumns - 2, mark);
    for (const int dots : cells[row]) picture += Braille(dots);
    picture += '\n';
  }
  return picture + absl::StrFormat("%*s%*s\n", kAxisColumns + 6, "step 1", width - 6,
                                   FormatCount(last_step_));
}

std::string DrawTimeSplit(const v1::Progress& progress, int columns, int most) {
  if (progress.ranks().empty()) return "";
  const auto parts_of = [&](int rank) { return MillisecondsOf(progress.ranks(rank)); };
  std::vector<int> ranks(progress.ranks_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, std::greater(),
                           [&](int rank) { return Total(parts_of(rank)) - parts_of(rank)[2]; });
  ranks.resize(std::min(progress.ranks_size(), most));
  std::ranges::sort(ranks);
  double longest = 1e-9;
  for (const int rank : ranks) longest = std::max(longest, Total(parts_of(rank)));

  const int width = std::max(10, columns - 58);
  std::vector<std::vector<std::string>> rows = {
      {"RANK", "DATA d", "COMPUTE #", "EXCHANGE x", "UPDATE u", "MEMORY", "TIME PER STEP"}};
  for (const int rank : ranks) {
    std::vector<std::string>& row = rows.emplace_back(1, absl::StrCat(rank));
    std::string bar;
    double so_far = 0;
    for (size_t i = 0; i < kMarks.size(); ++i) {
      row.push_back(absl::StrFormat("%.3g", parts_of(rank)[i]));
      so_far += std::max(0.0, parts_of(rank)[i]);
      bar.resize(std::lround(so_far / longest * width), kMarks[i]);
    }
    const v1::RankActivity& activity = progress.ranks(rank);
    row.push_back(FormatBytes(activity.device_memory_bytes() > 0 ? activity.device_memory_bytes()
                                                                 : activity.memory_bytes()));
    row.push_back(std::move(bar));
  }
  return FormatTable(rows) +
         "Times are in ms per step. Exchange is communication; update is the optimizer.\n" +
         (progress.ranks_size() > most ? absl::StrCat("These are the slowest ", most, " of ",
                                                      progress.ranks_size(), " ranks.\n")
                                       : "");
}

}  // namespace gradmesh::cli

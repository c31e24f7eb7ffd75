#include "common/checkpoint/first_version.h"

#include <algorithm>

#include "re2/re2.h"

namespace gradmesh::checkpoint {
namespace {

bool HaveSameRows(const v1::DataSummary& before, const v1::DataSummary& now) {
  const auto is_alike = [&](const auto& entry) {
    const auto found = now.features().find(entry.first);
    if (found == now.features().end()) return false;
    const v1::FeatureSummary& a = entry.second;
    const v1::FeatureSummary& b = found->second;
    // Only numbers are compared by range, because the range of ids also depends on the padding.
    const bool spans_alike =
        a.form() != v1::FeatureSummary::NUMBERS || (a.smallest().value() == b.smallest().value() &&
                                                    a.largest().value() == b.largest().value());
    return spans_alike && a.train_values() == b.train_values() &&
           a.lengths_key() == b.lengths_key();
  };
  return before.train_rows() == now.train_rows() && before.eval_rows() == now.eval_rows() &&
         std::ranges::all_of(before.features(), is_alike);
}

using SourceList = google::protobuf::RepeatedPtrField<v1::DataSummary::Source>;

// Replaces each source in `before` that was a staged file, and returns whether there was one.
bool AdoptStagedSources(const SourceList& now, SourceList& before) {
  static const LazyRE2 staged = {R"(/table-[0-9a-f]{32}/rows\.jsonl$)"};
  bool has_staged = false;
  for (int i = 0; i < std::min(before.size(), now.size()); ++i) {
    if (!RE2::PartialMatch(before[i].path(), *staged)) continue;
    before[i] = now[i];
    has_staged = true;
  }
  return has_staged;
}

}  // namespace

v1::CheckpointManifest WithDataAsReadNow(v1::CheckpointManifest saved, const v1::DataSpec& spec,
                                         const v1::DataSummary& data) {
  if (saved.version() != 1) return saved;
  v1::DataSpec& before = *saved.mutable_job()->mutable_data();
  // The digests of the files and of the vocabularies still tell whether the text is the same.
  if (!before.has_encoding() && spec.has_encoding()) before.set_encoding(spec.encoding());

  // The digest of JSON text says nothing about Arrow, so the summaries of the rows stand in for it.
  if (!HaveSameRows(saved.data(), data)) return saved;
  v1::DataSummary& summary = *saved.mutable_data();
  const bool in_train = AdoptStagedSources(data.train_sources(), *summary.mutable_train_sources());
  const bool in_eval = AdoptStagedSources(data.eval_sources(), *summary.mutable_eval_sources());
  if (!in_train && !in_eval) return saved;
  // The Python client of version 1 dropped these keys when it staged files beside in-memory data.
  if (spec.has_format()) before.set_format(spec.format());
  if (spec.has_delimiter()) before.set_delimiter(spec.delimiter());
  if (spec.has_skip_lines()) before.set_skip_lines(spec.skip_lines());
  if (spec.has_quoted()) before.set_quoted(spec.quoted());
  *before.mutable_columns() = spec.columns();
  return saved;
}

}  // namespace gradmesh::checkpoint

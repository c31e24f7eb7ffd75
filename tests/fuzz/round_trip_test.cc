// Random data is written in each format, and must be read back unchanged.

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/trained_model.h"
#include "common/job/job_file.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "common/storage/safetensors.h"
#include "tests/fuzz/parser_test.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::fuzz {
namespace {

class RoundTrip : public ParserTest {
 protected:
  static std::string Shown(const data::Cell& cell) {
    if (cell.kind() == data::Cell::Kind::kInteger) return absl::StrCat(cell.integer());
    if (cell.kind() == data::Cell::Kind::kReal) return FormatNumber(cell.real());
    if (cell.is_text() || cell.is_missing()) return std::string(cell.text());
    std::string items;
    for (const data::Cell& item : cell.items()) items += Shown(item) + " ";
    return "[" + items + "]";
  }

  // Rows are keyed by their line number.
  using Rows = std::map<int64_t, Texts>;

  absl::StatusOr<Rows> ReadRows(std::string text, const data::ReadOptions& options) {
    if (Below(2) == 0) text.pop_back();
    Write("rows",
          OneOf({"", "\ufeff"}) + absl::StrReplaceAll(text, {{"\n", OneOf({"\n", "\r\n", "\r"})}}));
    GM_ASSIGN_OR_RETURN(const auto source, data::OpenRows(files_, "/in/rows", options));
    for (Rows rows;;) {
      GM_ASSIGN_OR_RETURN(data::RowSource::Parser parser, source->Next());
      if (parser == nullptr) return rows;
      data::RowBlock block(source->facts());
      GM_RETURN_IF_ERROR(parser(block));
      if (!block.faults().empty()) return BadInput(block.faults().begin()->second);
      for (int64_t row = 0; row < block.rows(); ++row) {
        for (const data::Cell& cell : block.cells(row)) {
          rows[block.line(row)].push_back(Shown(cell));
        }
      }
    }
  }

  // The last file is longer than a block.
  static constexpr int kFiles = 100;
  static bool NeedsMore(int file, const std::string& text) {
    return file == kFiles - 1 && text.size() < data::RowSource::kBlockBytes + 1000;
  }

  v1::JobSpec RandomJob() {
    v1::JobSpec job;
    job.set_name(Text());
    job.set_seed(static_cast<int64_t>(random_()));
    (*job.mutable_labels())[Text()] = OneOf({Text(), "null", "~", "1e3", ""});
    job.mutable_data()->add_train("/" + Text());
    job.mutable_data()->set_eval_fraction(1.0 / (2 + Below(1000)));
    const std::string feature = Text();
    (*job.mutable_data()->mutable_features())[feature].mutable_number();
    for (int64_t left = 1 + Below(4); left > 0; --left) {
      v1::Layer& layer = *job.mutable_model()->add_layers();
      layer.add_inputs(feature);
      layer.mutable_dense()->set_units(1 + Below(1000));
    }
    v1::LossSpec& loss = *job.add_losses();
    loss.set_label(feature);
    loss.mutable_loss()->mutable_mse();
    job.mutable_optimizer()->mutable_adam()->set_learning_rate(std::abs(Real()));
    job.mutable_optimizer()->set_convention(OneOf({"keras", "torch"}));
    job.mutable_train()->set_batch_size(1 + Below(1000));
    job.mutable_resources()->set_ranks(1 + Below(kMostRanks));
    return ResolveJob(job).value();
  }
};

TEST_F(RoundTrip, LibSvm) {
  for (int file = 0; file < kFiles; ++file) {
    std::string text;
    Rows rows;
    for (int64_t line = 1, left = 1 + Below(8); left-- > 0 || NeedsMore(file, text); ++line) {
      const std::string label = OneOf({"+1", "-1", "0", "2.5", "3,4"});
      const std::string query = OneOf({"", "12"});
      absl::StrAppend(&text, label, query.empty() ? "" : " qid:", query);
      std::string indices;
      std::string values;
      for (int64_t count = Below(6); count > 0; --count) {
        const int64_t index = Below(size_t{1} << 32);
        const std::string value = FormatNumber(Real());
        absl::StrAppend(&text, OneOf({" ", "\t", "  "}), index, ":", value);
        absl::StrAppend(&indices, index, " ");
        absl::StrAppend(&values, value, " ");
      }
      rows[line] = {label, absl::StrCat("[indices [", indices, "] values [", values, "] ]"), query};
      const std::string end = OneOf({"\n", " \n", " # 1:2\n", "\n\n", "\n# why\n"});
      text += end;
      line += std::ranges::count(end, '\n') - 1;
    }
    data::ReadOptions options = {.wanted = {"label", "features", "qid"}};
    options.spec.set_format("libsvm");
    const absl::StatusOr<Rows> read = ReadRows(text, options);
    ASSERT_THAT(read, IsOk());
    ASSERT_EQ(*read, rows);
  }
}

TEST_F(RoundTrip, Csv) {
  for (int file = 0; file < kFiles; ++file) {
    const std::string delimiter = OneOf({",", ";", "\t", "|", "::"});
    data::ReadOptions options = {.wanted = {"id"}};
    for (int64_t left = 1 + Below(4); left > 0; --left) {
      options.wanted.push_back(absl::StrCat("c", left));
    }
    if (Below(2) == 0) options.spec.set_delimiter(delimiter);
    if (delimiter == "\t") options.spec.set_quoted(true);
    const auto line_of = [&](const Texts& cells) {
      const auto add = [&](std::string* out, const std::string& cell) {
        const bool quotes = cell.find_first_of(delimiter + "\n") != cell.npos || Below(3) == 0;
        *out += quotes ? "\"" + absl::StrReplaceAll(cell, {{"\"", "\"\""}}) + "\"" : cell;
      };
      return absl::StrJoin(cells, delimiter, add) + OneOf({"\n", "\n", "\n\n"});
    };
    std::string text = line_of(options.wanted);
    Rows rows;
    int64_t line = 1 + std::ranges::count(text, '\n');
    for (int64_t left = 1 + Below(8); left-- > 0 || NeedsMore(file, text);) {
      Texts& cells = rows[line] = {absl::StrCat(line)};
      while (cells.size() < options.wanted.size()) cells.push_back(Below(5) == 0 ? "" : Text());
      const std::string written = line_of(cells);
      text += written;
      line += std::ranges::count(written, '\n');
    }
    const absl::StatusOr<Rows> read = ReadRows(text, options);
    ASSERT_THAT(read, IsOk()) << text.substr(0, 1000);
    ASSERT_EQ(*read, rows) << text.substr(0, 1000);
  }
}

TEST_F(RoundTrip, SafetensorsIndex) {
  for (int file = 0; file < kFiles; ++file) {
    safetensors::Index index;
    int64_t bytes = 0;
    for (int64_t left = Below(8); left > 0; --left) {
      safetensors::Entry& entry = index[absl::StrCat(Text(), left)];
      entry.type = OneOf({"F64", "F32", "BF16", "I64", "BOOL", "F8_E5M2"});
      for (int64_t rank = Below(5); rank > 0; --rank) entry.shape.push_back(Below(6));
      bytes += Product(entry.shape) * safetensors::ElementBytes(entry.type);
    }
    const std::string whole = safetensors::LayOut(index) + std::string(bytes, 'w');
    Write("w", whole);
    const auto opened = files_.Open("/in/w").value();
    const absl::StatusOr<safetensors::Index> found = safetensors::ReadIndex(*opened);
    ASSERT_THAT(found, IsOk());
    ASSERT_EQ(found->size(), index.size());
    for (const auto& [name, entry] : index) {
      const safetensors::Entry& same = found->at(name);
      ASSERT_EQ(std::tie(same.type, same.shape, same.offset),
                std::tie(entry.type, entry.shape, entry.offset));
    }
    Write("w", whole.substr(0, Below(whole.size())));
    ASSERT_THAT(safetensors::ReadIndex(*opened), FailsWith(kBadInput, "cut short"));
  }
}

TEST_F(RoundTrip, Job) {
  for (int file = 0; file < kFiles; ++file) {
    const std::string text = ToJson(RandomJob(), /*on_one_line=*/Below(2) == 0);
    const auto read = JobFile::Parse(text, "/job.yaml", std::map<std::string, std::string>());
    ASSERT_THAT(read, IsOk()) << text;
    ASSERT_EQ(ToJson(ResolveJob(read->spec()).value(), text.find('\n') + 1 == text.size()), text);
  }
}

TEST_F(RoundTrip, CheckpointManifest) {
  for (int step = 0; step < 30; ++step) {
    v1::CheckpointManifest manifest;
    manifest.set_version(kCheckpointVersion);
    *manifest.mutable_job() = RandomJob();
    manifest.set_program_fingerprint(random_());
    manifest.mutable_state()->mutable_position()->set_step(step);
    manifest.mutable_state()->set_score(Real());
    const std::string draft = checkpoint::DirectoryOf("/in/attempt", step);
    *manifest.add_files() = checkpoint::WritePlainFile(files_, draft, Text(), Text()).value();
    ASSERT_THAT(checkpoint::Commit(files_, "/in/attempt", "/in", manifest), IsOk());
    const std::string folder = checkpoint::DirectoryOf("/in", step);
    const auto read = checkpoint::ReadManifest(files_, folder);
    ASSERT_THAT(read, IsOk());
    ASSERT_EQ(ToJson(*read), ToJson(manifest));

    std::string text = ReadFile(files_, folder + "/manifest.json", INT64_MAX).value();
    text[Below(text.size())] ^= 1 << Below(8);
    Write("manifest.json", text);
    ASSERT_FALSE(checkpoint::ReadManifest(files_, "/in").ok());
  }
}

TEST_F(RoundTrip, ModelManifestAndVocabularies) {
  for (int model = 0; model < 30; ++model) {
    v1::ModelManifest manifest;
    manifest.set_version(kModelVersion);
    *manifest.mutable_job() = RandomJob();
    std::map<std::string, Texts> vocabularies;
    std::string json = R"({"unused": ["word"])";
    for (int64_t left = Below(4); left > 0; --left) {
      const std::string name = absl::StrCat("feature ", left);
      Texts& words = vocabularies[name];
      Texts written;
      for (int64_t count = Below(5); count > 0; --count) {
        written.push_back(
            "\"" +
            absl::StrReplaceAll(words.emplace_back(Text()),
                                {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}, {"\t", "\\t"}}) +
            "\"");
      }
      absl::StrAppend(&json, ",\"", name, "\":[", absl::StrJoin(written, ","), "]");
      v1::FeatureSummary& summary = (*manifest.mutable_data()->mutable_features())[name];
      summary.set_vocabulary_owner(name);
      summary.set_vocabulary_size(std::ssize(words));
      summary.add_offset(Real());
      summary.add_scale(Real());
    }
    Write("model.json", ToJson(manifest));
    Write("vocabularies.json", json + "}");
    const auto read = checkpoint::ReadEncoding(files_, "/in");
    ASSERT_THAT(read, IsOk());
    ASSERT_EQ(ToJson(read->manifest), ToJson(manifest));
    ASSERT_EQ(read->vocabularies, vocabularies);
  }
}

}  // namespace
}  // namespace gradmesh::fuzz

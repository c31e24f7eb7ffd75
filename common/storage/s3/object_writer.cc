#include "common/storage/s3/object_writer.h"

#include <aws/core/utils/UUID.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartCopyRequest.h>
#include <aws/s3/model/UploadPartRequest.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <future>
#include <map>

#include "common/base/box.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/s3/object_reader.h"
#include "common/storage/s3/part_sizes.h"

namespace gradmesh::s3 {
namespace {

namespace model = Aws::S3::Model;

constexpr size_t kPartsInFlight = 4;
// The store says little while it copies a part, so a larger one could pass for a stall.
constexpr int64_t kCopiedPartBytes = 128 << 20;
// This metadata of an object tells which multipart upload has made it.
constexpr char kWriterField[] = "gradmesh-writer";

class ObjectWriter final : public Writer {
 public:
  ObjectWriter(Object object, int64_t expected_bytes)
      : object_(std::move(object)), expected_bytes_(expected_bytes) {}
  ObjectWriter(const ObjectWriter&) = delete;
  ObjectWriter& operator=(const ObjectWriter&) = delete;
  ~ObjectWriter() override {
    // A part that arrived after the abort would be kept, and paid for.
    in_flight_.clear();
    if (upload_id_.empty()) return;
    Client().AbortMultipartUpload(InUpload<model::AbortMultipartUploadRequest>());
  }

  absl::Status Append(std::string_view bytes) override {
    // The first part takes all that RewriteStart may replace.
    if (parts_ == 0 && part_.empty() && std::ssize(bytes) <= kLongestStart) {
      part_ = bytes;
      return absl::OkStatus();
    }
    while (!bytes.empty()) {
      const int64_t room = PartBytes(parts_ + 1, expected_bytes_) - std::ssize(part_);
      if (room <= 0) {
        GM_RETURN_IF_ERROR(EndPart());
        continue;
      }
      const std::string_view taken = bytes.substr(0, room);
      part_ += taken;
      bytes.remove_prefix(taken.size());
    }
    return absl::OkStatus();
  }

  absl::Status AppendFile(const File& file, int64_t bytes) override {
    const auto* const source = dynamic_cast<const ObjectReader*>(&file);
    if (source == nullptr || !part_.empty() || bytes < kSmallestPart ||
        bytes > source->Size().value()) {
      return Writer::AppendFile(file, bytes);
    }
    for (const Range range :
         EvenShares(bytes, static_cast<int>(std::min<int64_t>(CeilDiv(bytes, kCopiedPartBytes),
                                                              kMostParts / 2)))) {
      GM_RETURN_IF_ERROR(BeginUpload());
      auto request = InUpload<model::UploadPartCopyRequest>();
      request.SetPartNumber(++parts_);
      request.SetCopySource(source->object().bucket + "/" + source->object().key);
      request.SetCopySourceIfMatch(source->etag());
      request.SetCopySourceRange(absl::StrCat("bytes=", range.begin, "-", range.end - 1));
      GM_RETURN_IF_ERROR(Start(parts_, [this, request]() -> absl::StatusOr<std::string> {
        const auto answer = Client().UploadPartCopy(request);
        GM_RETURN_IF_ERROR(object_.Check("write", answer));
        return answer.GetResult().GetCopyPartResult().GetETag();
      }));
    }
    return absl::OkStatus();
  }

  absl::Status RewriteStart(std::string_view bytes) override {
    std::string& start = parts_ == 0 ? part_ : first_part_;
    if (bytes.size() > start.size()) {
      return absl::InternalError("the start of " + object_.Url() + " has already been sent");
    }
    start.replace(0, bytes.size(), bytes);
    return absl::OkStatus();
  }

  absl::Status Commit() override {
    if (parts_ == 0) {
      auto request = object_.Make<model::PutObjectRequest>();
      SetBody(request, std::move(part_));
      return object_.Check("write", Client().PutObject(request));
    }
    if (!part_.empty()) GM_RETURN_IF_ERROR(EndPart());
    if (!first_part_.empty()) GM_RETURN_IF_ERROR(SendPart(1, std::move(first_part_)));
    GM_RETURN_IF_ERROR(AwaitParts(/*all_but=*/0));
    model::CompletedMultipartUpload upload;
    for (const auto& [number, etag] : etags_) {
      upload.AddParts(model::CompletedPart().WithPartNumber(number).WithETag(etag));
    }
    auto request = InUpload<model::CompleteMultipartUploadRequest>();
    request.SetMultipartUpload(std::move(upload));
    const auto answer = Client().CompleteMultipartUpload(request);
    // If the answer to the first try is lost, the retry finds that the upload is gone.
    if (!answer.IsSuccess() && (answer.GetError().ShouldRetry() || !IsInPlace())) {
      return object_.Error("write", answer.GetError());
    }
    upload_id_.clear();
    return absl::OkStatus();
  }

 private:
  template <typename Request>
  Request InUpload() const {
    auto request = object_.Make<Request>();
    request.SetUploadId(upload_id_);
    return request;
  }

  bool IsInPlace() const {
    const auto head = Client().HeadObject(object_.Make<model::HeadObjectRequest>());
    if (!head.IsSuccess()) return false;
    const auto& fields = head.GetResult().GetMetadata();
    return fields.contains(kWriterField) && fields.at(kWriterField) == writer_id_;
  }

  absl::Status BeginUpload() {
    if (!upload_id_.empty()) return absl::OkStatus();
    const auto answer =
        Client().CreateMultipartUpload(object_.Make<model::CreateMultipartUploadRequest>()
                                           .WithContentType("application/octet-stream")
                                           .AddMetadata(kWriterField, writer_id_));
    GM_RETURN_IF_ERROR(object_.Check("write", answer));
    upload_id_ = answer.GetResult().GetUploadId();
    return absl::OkStatus();
  }

  // The first part is sent last, so that RewriteStart can still change it.
  absl::Status EndPart() {
    if (++parts_ > 1) return SendPart(parts_, std::exchange(part_, {}));
    first_part_ = std::exchange(part_, {});
    return absl::OkStatus();
  }

  absl::Status SendPart(int number, std::string bytes) {
    GM_RETURN_IF_ERROR(BeginUpload());
    auto request = InUpload<model::UploadPartRequest>();
    request.SetPartNumber(number);
    return Start(
        number, [this, request, bytes = std::move(bytes)]() mutable -> absl::StatusOr<std::string> {
          SetBody(request, std::move(bytes));
          const auto answer = Client().UploadPart(request);
          GM_RETURN_IF_ERROR(object_.Check("write", answer));
          return answer.GetResult().GetETag();
        });
  }

  // Runs `send`, which returns the part's ETag, on a thread of its own.
  absl::Status Start(int number, std::function<absl::StatusOr<std::string>()> send) {
    GM_RETURN_IF_ERROR(AwaitParts(kPartsInFlight - 1));
    in_flight_.emplace_back(number, std::async(std::launch::async, std::move(send)));
    return absl::OkStatus();
  }

  absl::Status AwaitParts(size_t all_but) {
    while (in_flight_.size() > all_but) {
      auto [number, etag] = std::move(in_flight_.front());
      in_flight_.pop_front();
      GM_ASSIGN_OR_RETURN(etags_[number], etag.get());
    }
    return absl::OkStatus();
  }

  const Object object_;
  const int64_t expected_bytes_;
  const std::string writer_id_ = Aws::Utils::UUID::RandomUUID();
  std::string upload_id_;
  int parts_ = 0;  // This counts the parts before `part_`, which is being filled.
  std::string part_;
  std::string first_part_;
  std::map<int, std::string> etags_;
  std::deque<std::pair<int, std::future<absl::StatusOr<std::string>>>> in_flight_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Writer>> CreateObject(Object object, int64_t expected_bytes) {
  if (object.key.empty()) {
    return absl::FailedPreconditionError(object.Url() + " is a bucket, not a file");
  }
  if (expected_bytes > kLargestObject) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot write ", FormatBytes(expected_bytes), " to ", object.Url(),
                     ": an object has at most ", FormatBytes(kLargestObject)));
  }
  return std::make_unique<ObjectWriter>(std::move(object), expected_bytes);
}

}  // namespace gradmesh::s3

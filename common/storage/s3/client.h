// What the parts of the S3 module share: the SDK's client, the names of objects, and errors.

#ifndef GRADMESH_COMMON_STORAGE_S3_CLIENT_H_
#define GRADMESH_COMMON_STORAGE_S3_CLIENT_H_

#include <aws/core/utils/HashingUtils.h>
#include <aws/s3/S3Client.h>

#include <memory>
#include <sstream>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradmesh::s3 {

// Returns the process's client, which takes its settings from the AWS_* variables and the files in
// ~/.aws. It is thread-safe, and retries a request that is throttled or cut off.
const Aws::S3::S3Client& Client();

// The place that a URL names.
struct Object {
  // The URL is normalized as it is for the checks of access, so that both mean the same object.
  static absl::StatusOr<Object> Parse(const std::string& url);

  // Returns a request of the SDK's that is about this object.
  template <typename Request>
  Request Make() const {
    Request request;
    request.SetBucket(bucket);
    request.SetKey(key);
    return request;
  }

  // Returns the start of the keys that lie in this object, taken as a folder.
  std::string Prefix() const { return key.empty() ? "" : key + "/"; }
  std::string Url() const;
  // Describes a failure to do `verb` to the object. The message never has a credential in it.
  absl::Status Error(std::string_view verb, const Aws::S3::S3Error& error) const;

  template <typename Outcome>
  absl::Status Check(std::string_view verb, const Outcome& outcome) const {
    return outcome.IsSuccess() ? absl::OkStatus() : Error(verb, outcome.GetError());
  }

  std::string bucket;
  std::string key;  // The key has no slash at its end.
};

// Gives an upload its bytes, with a digest by which the store refuses any that change on the way.
template <typename Request>
void SetBody(Request& request, std::string bytes) {
  request.SetContentMD5(
      Aws::Utils::HashingUtils::Base64Encode(Aws::Utils::HashingUtils::CalculateMD5(bytes)));
  request.SetContentLength(std::ssize(bytes));
  request.SetContentType("application/octet-stream");
  request.SetBody(std::make_shared<std::stringstream>(std::move(bytes)));
}

}  // namespace gradmesh::s3

#endif  // GRADMESH_COMMON_STORAGE_S3_CLIENT_H_

#include "common/storage/s3/client.h"

#include <aws/core/Aws.h>
#include <aws/core/client/RetryStrategy.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/paths.h"

namespace gradmesh::s3 {
namespace {

constexpr int kDefaultAttempts = 8;

// Returns the value of the first of these variables that has one.
std::string FirstVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* const value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

// The SDK's rules for what to retry, with a shorter first pause: each is random, and below a limit
// that doubles from 50 ms. Eight attempts then take about three seconds.
class Retries final : public Aws::Client::StandardRetryStrategy {
 public:
  using StandardRetryStrategy::StandardRetryStrategy;

  // The SDK also keeps a budget of retries. An outage would use that up, and for long afterwards
  // one throttled request would then count as the next outage.
  bool ShouldRetry(const Aws::Client::AWSError<Aws::Client::CoreErrors>& error,
                   long retries) const override {  // NOLINT(google-runtime-int)
    return error.ShouldRetry() && retries + 1 < GetMaxAttempts();
  }

  // NOLINTNEXTLINE(google-runtime-int): the SDK sets the types.
  long CalculateDelayBeforeNextRetry(
      const Aws::Client::AWSError<Aws::Client::CoreErrors>& /*error*/,
      long retries) const override {  // NOLINT(google-runtime-int)
    return std::random_device()() % std::min(50U << std::min<int64_t>(retries, 10), 20'000U);
  }
};

// The library has the path of its build's certificates in it, which a wheel does not bring along.
std::string CertificateAuthorities() {
  std::string chosen = FirstVariable({"AWS_CA_BUNDLE", "SSL_CERT_FILE"});
  if (!chosen.empty()) return chosen;
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return "";
}

const Aws::S3::S3Client* MakeClient() {
  // The SDK's log stays off, since it would show the headers that hold credentials.
  auto& options = *new Aws::SDKOptions;
  options.httpOptions.installSigPipeHandler = true;
  Aws::InitAPI(options);

  Aws::S3::S3ClientConfiguration settings;
  const std::string endpoint = FirstVariable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  if (!endpoint.empty()) settings.endpointOverride = endpoint;
  // Stores other than Amazon's seldom have a host name for each bucket.
  settings.useVirtualAddressing = settings.endpointOverride.empty();
  settings.caFile = CertificateAuthorities();
  settings.allowSystemProxy = true;
  settings.connectTimeoutMs = 3'000;
  settings.requestTimeoutMs = 30'000;  // This limits a stall, not a whole transfer.
  // Many compatible stores lack the SDK's newer checksums, and all check Content-MD5.
  settings.checksumConfig.requestChecksumCalculation =
      Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  settings.checksumConfig.responseChecksumValidation =
      Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  int attempts = 0;
  if (!absl::SimpleAtoi(FirstVariable({"AWS_MAX_ATTEMPTS"}), &attempts) || attempts < 1) {
    attempts = kDefaultAttempts;
  }
  settings.retryStrategy = std::make_shared<Retries>(attempts);
  return new Aws::S3::S3Client(settings);
}

}  // namespace

const Aws::S3::S3Client& Client() {
  static const Aws::S3::S3Client* const client = MakeClient();
  return *client;
}

absl::StatusOr<Object> Object::Parse(const std::string& url) {
  const std::string normal = NormalPath(url);
  if (const absl::Status status = CheckPath(normal); !status.ok()) {
    return absl::FailedPreconditionError(status.message());
  }
  const std::pair<std::string, std::string> parts = absl::StrSplit(
      absl::StripSuffix(absl::StripPrefix(normal, kS3Scheme), "/"), absl::MaxSplits('/', 1));
  return Object{parts.first, parts.second};
}

std::string Object::Url() const {
  return absl::StrCat(kS3Scheme, bucket, key.empty() ? "" : "/", key);
}

absl::Status Object::Error(std::string_view verb, const Aws::S3::S3Error& error) const {
  using enum Aws::Http::HttpResponseCode;
  const auto say = [&](std::string_view cause) {
    return absl::StrCat("cannot ", verb, " ", Url(), ": ", Printable(cause));
  };
  const std::string& name = error.GetExceptionName();
  const Aws::Http::HttpResponseCode code = error.GetResponseCode();
  if (name == "NoSuchBucket") return absl::NotFoundError(say("there is no such bucket"));
  if (name == "NoSuchUpload") return absl::UnavailableError(say("its upload has been aborted"));
  if (code == NOT_FOUND) return absl::NotFoundError(say("there is no such object"));
  if (code == PRECONDITION_FAILED || code == CONFLICT) {
    return absl::FailedPreconditionError(say("it has changed meanwhile"));
  }
  // The store's own text is left out here, because it may quote the key's id or a token.
  if (code == FORBIDDEN || code == UNAUTHORIZED || name.find("Token") != std::string::npos ||
      name.starts_with("Authorization")) {
    return absl::PermissionDeniedError(
        say(absl::StrCat("the store refuses access", name.empty() ? "" : " (" + name + ")",
                         "; check the AWS credentials, their rights and AWS_REGION")));
  }
  if (code == MOVED_PERMANENTLY) {
    return absl::FailedPreconditionError(say("the bucket is in another region; set AWS_REGION"));
  }
  const std::string cause =
      code == REQUEST_NOT_MADE
          ? "the store does not answer (" + error.GetMessage() + ")"
          : absl::StrCat("HTTP ", static_cast<int>(code), " ", name, " ", error.GetMessage());
  return error.ShouldRetry() ? OutageError(say(cause)) : absl::UnavailableError(say(cause));
}

}  // namespace gradmesh::s3

#include "worker/data/media/sound.h"

#include <sndfile.h>
#include <soxr.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/mutex.h"
#include "common/base/box.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/media_files.h"

namespace gradmesh::data {
namespace {

constexpr int kLowestRate = 100;
constexpr int kHighestRate = 768'000;

// Both libraries use global state while they open a file or design a filter.
absl::Mutex& SoundSetupMutex() {
  static absl::NoDestructor<absl::Mutex> mutex;
  return *mutex;
}

// Some programs put an ID3 tag before a FLAC stream.
std::string_view WithoutId3Tag(std::string_view file) {
  constexpr size_t kHeaderBytes = 10;
  if (!file.starts_with("ID3") || file.size() < kHeaderBytes) return file;
  size_t size = 0;
  for (const char digit : file.substr(6, 4)) size = size * 128 + (digit & 127);
  const std::string_view rest = file.substr(std::min(file.size(), kHeaderBytes + size));
  return rest.starts_with("fLaC") ? rest : file;
}

// libsndfile reads what is left of a WAV file without complaint. A program that writes to a pipe
// cannot know the size, and states one near 2 or 4 GB.
bool IsCutShortWav(std::string_view file) {
  uint32_t stated = 0;
  std::memcpy(&stated, file.data() + 4, sizeof(stated));
  return stated > file.size() && stated < 0x7ff00000;
}

absl::Status CheckSoundFormat(std::string_view file) {
  const std::optional<MediaFormat> format = MediaFormatOf(file);
  if (!format) return BadInput(file.empty() ? "the file is empty" : "this is no WAV or FLAC file");
  if (format->name != "WAV" && format->name != "FLAC") {
    return BadInput("this is ", format->name, ", but audio must be WAV or FLAC");
  }
  if (format->name == "WAV" && IsCutShortWav(file)) return BadInput("this WAV file is cut short");
  return absl::OkStatus();
}

// A file in memory, as libsndfile's callbacks see it.
struct SoundStream {
  static SoundStream& Of(void* self) { return *static_cast<SoundStream*>(self); }
  static sf_count_t Size(void* self) { return std::ssize(Of(self).file); }
  static sf_count_t Tell(void* self) { return Of(self).position; }
  static sf_count_t Seek(sf_count_t offset, int whence, void* self) {
    const sf_count_t base = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? Tell(self) : Size(self);
    if (offset < -base || offset > INT64_MAX - base) return -1;
    return Of(self).position = base + offset;
  }
  static sf_count_t Read(void* out, sf_count_t count, void* self) {
    if (count <= 0 || Tell(self) >= Size(self)) return 0;
    count = static_cast<sf_count_t>(Of(self).file.copy(static_cast<char*>(out), count, Tell(self)));
    Of(self).position += count;
    return count;
  }

  std::string_view file;
  sf_count_t position = 0;
};

using SoundFile = std::unique_ptr<SNDFILE, int (*)(SNDFILE*)>;

absl::StatusOr<SoundFile> OpenSound(SoundStream& stream, SF_INFO& info) {
  SF_VIRTUAL_IO calls = {SoundStream::Size, SoundStream::Seek, SoundStream::Read, nullptr,
                         SoundStream::Tell};
  const absl::MutexLock lock(SoundSetupMutex());
  SoundFile file(sf_open_virtual(&calls, SFM_READ, &info, &stream), sf_close);
  if (file == nullptr) return BadInput("this sound file is broken: ", sf_strerror(nullptr));
  return file;
}

absl::Status CheckSoundHeader(const SF_INFO& info, int64_t max_samples) {
  if (info.samplerate < kLowestRate || info.samplerate > kHighestRate) {
    return BadInput("the sound has the rate ", info.samplerate, ", but a rate must be from ",
                    kLowestRate, " to ", FormatCount(kHighestRate));
  }
  if (info.frames <= 0) return BadInput("the sound has no samples");
  if (info.frames == SF_COUNT_MAX) {
    return BadInput("the file does not state its length, as when it was written to a pipe");
  }
  if (info.frames <= max_samples / info.channels) return absl::OkStatus();
  return BadInput("the sound has ", FormatCount(info.frames), " samples in ",
                  Counted(info.channels, "channel"), ", but the feature's max_samples is ",
                  FormatCount(max_samples));
}

// Fills as much of `out` as the sound yields, at the quality that librosa uses by default.
absl::Status Resample(const Sound& sound, int64_t rate, std::span<float> out) {
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
  soxr_error_t error = nullptr;
  std::unique_ptr<soxr, void (*)(soxr_t)> resampler(nullptr, soxr_delete);
  {
    const absl::MutexLock lock(SoundSetupMutex());
    resampler.reset(soxr_create(static_cast<double>(sound.rate), static_cast<double>(rate), 1,
                                &error, nullptr, &quality, nullptr));
  }
  // The filter reaches no further than this margin, so later samples cannot change the result.
  const int64_t margin = 1000 * CeilDiv(sound.rate, rate);
  const int64_t needed =
      std::min(std::ssize(sound.samples), std::ssize(out) * sound.rate / rate + margin);
  size_t done = 0;
  if (error == nullptr) {
    error = soxr_process(resampler.get(), sound.samples.data(), needed, nullptr, out.data(),
                         out.size(), &done);
  }
  if (error == nullptr && done < out.size()) {
    out = out.subspan(done);
    error = soxr_process(resampler.get(), nullptr, 0, nullptr, out.data(), out.size(), &done);
  }
  if (error == nullptr) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("cannot resample a sound: ", error));
}

void Standardize(std::span<float> samples) {
  // This is the constant of transformers' feature extractors, which keeps silence finite.
  constexpr double kEpsilon = 1e-7;
  const auto count = static_cast<double>(samples.size());
  const double mean = std::accumulate(samples.begin(), samples.end(), 0.0) / count;
  double squares = 0;
  for (const float sample : samples) squares += (sample - mean) * (sample - mean);
  const double deviation = std::sqrt(squares / count + kEpsilon);
  for (float& sample : samples) sample = static_cast<float>((sample - mean) / deviation);
}

}  // namespace

absl::StatusOr<Sound> DecodeSound(std::string_view file, int64_t max_samples) {
  SoundStream stream = {WithoutId3Tag(file)};
  GM_RETURN_IF_ERROR(CheckSoundFormat(stream.file));
  SF_INFO info = {};
  GM_ASSIGN_OR_RETURN(const SoundFile opened, OpenSound(stream, info));
  GM_RETURN_IF_ERROR(CheckSoundHeader(info, max_samples));
  constexpr int64_t kFramesAtOnce = 4096;
  Sound sound = {info.samplerate};
  std::vector<float> frames(kFramesAtOnce * info.channels);
  for (int64_t left = info.frames; left > 0; left -= kFramesAtOnce) {
    const int64_t count = std::min(left, kFramesAtOnce);
    if (sf_readf_float(opened.get(), frames.data(), count) != count ||
        sf_error(opened.get()) != SF_ERR_NO_ERROR) {
      return BadInput("this sound file is broken or cut short");
    }
    for (int64_t i = 0; i < count; ++i) {
      const auto frame = frames.begin() + i * info.channels;
      const float mean = std::accumulate(frame, frame + info.channels, 0.0f) / info.channels;
      if (!std::isfinite(mean)) return BadInput("the sound has a sample that is not finite");
      sound.samples.push_back(mean);
    }
  }
  return sound;
}

int64_t SampleCount(const Sound& sound, const v1::AudioSpec& options) {
  const int64_t count = CeilDiv(std::ssize(sound.samples) * options.rate(), sound.rate);
  if (options.has_length()) return std::min(count, options.length());
  return options.has_max_length() ? std::min(count, options.max_length()) : count;
}

absl::Status ReadSamples(std::string_view file, const v1::AudioSpec& options,
                         std::span<float> out) {
  GM_ASSIGN_OR_RETURN(const Sound sound, DecodeSound(file, options.max_samples()));
  std::ranges::fill(out, 0.0f);
  out = out.first(std::min(std::ssize(out), SampleCount(sound, options)));
  if (sound.rate == options.rate()) {
    std::copy_n(sound.samples.begin(), out.size(), out.begin());
  } else {
    GM_RETURN_IF_ERROR(Resample(sound, options.rate(), out));
  }
  if (options.normalize()) Standardize(out);
  return absl::OkStatus();
}

}  // namespace gradmesh::data

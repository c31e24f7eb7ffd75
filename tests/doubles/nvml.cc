// A double of libnvidia-ml.so.1. NVML_DOUBLE_GPUS lists the bytes of each GPU, with commas; a GPU
// of 0 bytes is one that has failed, and "BYTES/N" is one in MIG mode with N slices.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum Result {
  kSuccess = 0,
  kNotSupported = 3,
  kNoPermission = 4,
  kNotFound = 6,
  kDriverNotLoaded = 9,
  kGpuIsLost = 15
};

struct Gpu {
  std::string uuid;
  uint64_t bytes;
  bool is_sliced = false;
  std::vector<Gpu> slices;
};

constexpr unsigned kMigPlaces = 7;

std::vector<Gpu> gpus;

}  // namespace

extern "C" {

const char* nvmlErrorString(int code) {
  return code == kDriverNotLoaded ? "Driver Not Loaded"
         : code == kGpuIsLost     ? "GPU is lost"
                                  : "Not Found";
}

int nvmlInit_v2() {
  const char* list = std::getenv("NVML_DOUBLE_GPUS");
  if (list == nullptr) return kDriverNotLoaded;
  std::istringstream items(list);
  for (std::string item; std::getline(items, item, ',');) {
    const std::string name = std::to_string(gpus.size()) + "d0b1e";
    const size_t slash = item.find('/');
    Gpu gpu = {"GPU-" + name, std::stoull(item), slash != std::string::npos, {}};
    const int slices = gpu.is_sliced ? std::stoi(item.substr(slash + 1)) : 0;
    for (int i = 0; i < slices; ++i) {
      gpu.slices.push_back({"MIG-" + name + std::to_string(i), gpu.bytes / slices, false, {}});
    }
    gpus.push_back(gpu);
  }
  return kSuccess;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpus.size();
  return kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu** gpu) {
  *gpu = &gpus.at(index);
  return (*gpu)->bytes == 0 ? kGpuIsLost : kSuccess;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Gpu** found) {
  for (Gpu& gpu : gpus) {
    *found = &gpu;
    if (gpu.uuid == uuid) return kSuccess;
    for (Gpu& slice : gpu.slices) {
      *found = &slice;
      if (slice.uuid == uuid) return kSuccess;
    }
  }
  return kNotFound;
}

int nvmlDeviceGetMigMode(Gpu* gpu, unsigned* current, unsigned* pending) {
  *current = *pending = 1;
  return gpu->is_sliced ? kSuccess : kNotSupported;
}

int nvmlDeviceGetMaxMigDeviceCount(Gpu* /*gpu*/, unsigned* count) {
  *count = kMigPlaces;
  return kSuccess;
}

// The slices take every other place, so that there are empty ones between them.
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu* gpu, unsigned place, Gpu** slice) {
  if (place % 2 != 0 || place / 2 >= gpu->slices.size()) return kNotFound;
  *slice = &gpu->slices[place / 2];
  return kSuccess;
}

int nvmlDeviceGetUUID(Gpu* gpu, char* text, unsigned size) {
  std::snprintf(text, size, "%s", gpu->uuid.c_str());
  return kSuccess;
}

int nvmlDeviceGetName(Gpu* /*gpu*/, char* text, unsigned size) {
  std::snprintf(text, size, "GPU double");
  return kSuccess;
}

// `memory` gets the total, free and used bytes.
int nvmlDeviceGetMemoryInfo(Gpu* gpu, uint64_t* memory) {
  if (gpu->is_sliced) return kNoPermission;
  memory[0] = gpu->bytes;
  memory[2] = gpu->bytes / 4;
  memory[1] = memory[0] - memory[2];
  return kSuccess;
}

int nvmlDeviceGetUtilizationRates(Gpu* /*gpu*/, unsigned* percent) {
  percent[0] = 40;
  percent[1] = 10;
  return kSuccess;
}

}  // extern "C"

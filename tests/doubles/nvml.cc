// A double of libnvidia-ml.so.1. NVML_DOUBLE_GPUS lists the bytes of each GPU, with commas; a GPU
// of 0 bytes is one that has failed.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum Result { kSuccess = 0, kNotFound = 6, kDriverNotLoaded = 9, kGpuIsLost = 15 };

struct Gpu {
  std::string uuid;
  uint64_t bytes;
};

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
    gpus.push_back({"GPU-" + std::to_string(gpus.size()) + "d0b1e", std::stoull(item)});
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
  }
  return kNotFound;
}

int nvmlDeviceGetUUID(Gpu* gpu, char* text, unsigned size) {
  std::snprintf(text, size, "%s", gpu->uuid.c_str());
  return kSuccess;
}

int nvmlDeviceGetName(Gpu* /*gpu*/, char* text, unsigned size) {
  std::snprintf(text, size, "GPU double");
  return kSuccess;
}

// Total, free and used.
int nvmlDeviceGetMemoryInfo(Gpu* gpu, uint64_t* memory) {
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

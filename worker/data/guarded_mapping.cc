#include "worker/data/guarded_mapping.h"

#include <sys/mman.h>

#include <mutex>
#include <utility>

namespace gradmesh::data {
namespace {

thread_local const GuardedMapping* mapping_in_scope = nullptr;
struct sigaction earlier_bus_action;

}  // namespace

GuardedMapping::Scope::Scope(const GuardedMapping* mapping)
    : outer_(std::exchange(mapping_in_scope, mapping)) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

GuardedMapping::Scope::~Scope() {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  mapping_in_scope = outer_;
}

GuardedMapping::GuardedMapping(std::shared_ptr<const std::string_view> bytes)
    : bytes_(std::move(bytes)) {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action = {};
    action.sa_sigaction = OnBusError;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_bus_action);
  });
}

bool GuardedMapping::has_failed() const {
  // The fence keeps the reads of the mapping before that of the flag.
  std::atomic_thread_fence(std::memory_order_acquire);
  return has_failed_;
}

void GuardedMapping::OnBusError(int signal, siginfo_t* info, void* /*context*/) {
  if (const GuardedMapping* mapping = mapping_in_scope; mapping != nullptr && info->si_code > 0) {
    const std::string_view bytes = mapping->bytes();
    const char* const address = static_cast<const char*>(info->si_addr);
    if (address >= bytes.data() && address < bytes.data() + bytes.size()) {
      mapping->has_failed_ = true;
      if (mmap(const_cast<char*>(bytes.data()), bytes.size(), PROT_READ,
               MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED) {
        return;
      }
    }
  }
  // Any other bus error has the effect that it would have had without this handler.
  sigaction(signal, &earlier_bus_action, nullptr);
  raise(signal);
}

}  // namespace gradmesh::data

#ifndef GRADMESH_WORKER_DATA_GUARDED_MAPPING_H_
#define GRADMESH_WORKER_DATA_GUARDED_MAPPING_H_

#include <atomic>
#include <csignal>
#include <memory>
#include <string_view>

namespace gradmesh::data {

// A mapped file that can be read without the risk of SIGBUS. Linux sends that signal for a page
// that it cannot supply, as when the file has been cut short, or removed by another host of NFS.
// The whole mapping then reads as zeros, so a reader must ask has_failed() before it uses what it
// has copied. The class is thread-safe.
class GuardedMapping {
 public:
  // A thread may read the mapping only while it has a Scope for it.
  class Scope {
   public:
    // `mapping` may be null.
    explicit Scope(const GuardedMapping* mapping);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const GuardedMapping* const outer_;
  };

  // `bytes` is the result of File::Map.
  explicit GuardedMapping(std::shared_ptr<const std::string_view> bytes);

  std::string_view bytes() const { return *bytes_; }
  bool has_failed() const;

 private:
  static void OnBusError(int signal, siginfo_t* info, void* context);

  const std::shared_ptr<const std::string_view> bytes_;
  mutable std::atomic<bool> has_failed_ = false;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_GUARDED_MAPPING_H_

// Replaces BLAS's sgemm, in which LibTorch's float32 matrix products on a CPU end, with oneDNN's.
// MKL would leave AVX-512 unused on processors that are not Intel's. The replacement works because
// the loader searches this library before MKL.

#include <dlfcn.h>

#include <cstdint>

#include "absl/log/absl_check.h"
#include "oneapi/dnnl/dnnl.h"

namespace {

// LibTorch holds an older oneDNN, and both export the code that sets up their kernels. If this one
// were linked, one of the two would set up the other's.
decltype(dnnl_sgemm)* LoadProduct() {
  void* library = dlopen("libdnnl.so.3", RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  ABSL_CHECK(library != nullptr) << dlerror();
  return reinterpret_cast<decltype(dnnl_sgemm)*>(dlsym(library, "dnnl_sgemm"));
}

char Transposition(const char* fortran) { return *fortran == 'n' || *fortran == 'N' ? 'N' : 'T'; }

}  // namespace

extern "C" void sgemm_(const char* transpose_a, const char* transpose_b, const int32_t* m,
                       const int32_t* n, const int32_t* k, const float* alpha, const float* a,
                       const int32_t* a_stride, const float* b, const int32_t* b_stride,
                       const float* beta, float* c, const int32_t* c_stride) {
  static const auto product = LoadProduct();
  // oneDNN is row-major and BLAS is column-major, so this call computes the transposed product.
  ABSL_CHECK_EQ(product(Transposition(transpose_b), Transposition(transpose_a), *n, *m, *k, *alpha,
                        b, *b_stride, a, *a_stride, *beta, c, *c_stride),
                dnnl_success);
}

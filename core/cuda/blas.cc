#include "core/cuda/blas.h"

#include <dlfcn.h>
#include <poseidon/error.h>

#include <string>

namespace poseidon::cuda {
namespace {

/// The framework's copy comes first. Then comes the version of this build's toolkit, which the driver is known to take.
void* open_blas() {
  const std::string own = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : {own.c_str(), "libcublas.so.13", "libcublas.so.12"}) {
      if (void* library = dlopen(name, RTLD_NOW | only_if_loaded)) return library;
    }
  }
  throw Error(std::string("GPUs need cuBLAS 12 or 13, which PyTorch's builds for CUDA bring along: ") + dlerror());
}

Blas load_blas() {
  void* const library = open_blas();
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) throw Error(dlerror());
  };
  Blas found{};
  find(found.create, "cublasCreate_v2");
  find(found.destroy, "cublasDestroy_v2");
  find(found.set_stream, "cublasSetStream_v2");
  find(found.get_version, "cublasGetVersion_v2");
  find(found.status_string, "cublasGetStatusString");
  find(found.gemm, "cublasGemmEx");
  return found;
}

}  // namespace

const Blas& blas() {
  static const Blas found = load_blas();
  return found;
}

}  // namespace poseidon::cuda

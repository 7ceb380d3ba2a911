#include "core/device/driver.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <filesystem>

namespace poseidon {
namespace {

constexpr const char* module_name = "libposeidon_cuda.so";

/// A copy that the process has already is taken first, as for any library. Otherwise it lies beside this code.
void* load_module() {
  if (void* loaded = dlopen(module_name, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  Dl_info self{};
  dladdr(module_name, &self);
  const std::filesystem::path path = std::filesystem::path(self.dli_fname).replace_filename(module_name);
  if (!std::filesystem::exists(path)) {
    throw Error(
        fmt::format("this Poseidon was built without CUDA, so there is no {}. Install the CUDA toolkit and NCCL, put "
                    "nvcc on the PATH, and build it again",
                    path.string()));
  }
  if (void* loaded = dlopen(path.c_str(), RTLD_NOW)) return loaded;
  throw Error(fmt::format("GPUs need NCCL 2, which PyTorch's builds for CUDA bring along: {}", dlerror()));
}

}  // namespace

const CudaModule& cuda_module() {
  static const auto* const module = static_cast<const CudaModule*>(dlsym(load_module(), "poseidon_cuda"));
  if (module == nullptr || std::string_view(module->version) != POSEIDON_VERSION) {
    throw Error(fmt::format("{} is not that of Poseidon {}; install Poseidon again", module_name, POSEIDON_VERSION));
  }
  return *module;
}

}  // namespace poseidon

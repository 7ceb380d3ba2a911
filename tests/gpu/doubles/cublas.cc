// The double of cuBLAS: a general matrix product into float32 or float64.
#include <cublas_v2.h>

#include <algorithm>
#include <bit>
#include <map>

#include "core/cuda/blas.h"
#include "core/math/half.h"
#include "tests/gpu/doubles/settings.h"
#include "tests/gpu/doubles/streams.h"

namespace poseidon::doubles {
namespace {

struct Blas {
  int gpu = 0;
  cudaStream_t stream = nullptr;
};

auto& blas_handles() {
  static auto& all = *new std::map<cublasHandle_t, Blas>;
  return all;
}

cublasStatus_t check_handle(const char* call, cublasHandle_t handle) {
  if (fails(call)) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (!blas_handles().contains(handle)) return refuse(CUBLAS_STATUS_NOT_INITIALIZED, call, "there is no such handle");
  if (blas_handles()[handle].gpu == current_gpu()) return CUBLAS_STATUS_SUCCESS;
  return refuse(CUBLAS_STATUS_EXECUTION_FAILED, call, "the handle is not the current device's");
}

/// Stored by columns. `rows` and `columns` are those that the product sees, after any transposition.
struct Matrix {
  const void* address;
  cudaDataType type;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading;
  bool is_transposed;
  std::byte* bytes = nullptr;

  [[nodiscard]] std::int64_t stored_rows() const { return is_transposed ? columns : rows; }
  [[nodiscard]] std::int64_t stored_columns() const { return is_transposed ? rows : columns; }
  [[nodiscard]] bool has_valid_shape() const {
    return rows >= 0 && columns >= 0 && leading >= std::max<std::int64_t>(stored_rows(), 1);
  }

  bool find_bytes(int gpu, Blocks& uses) {
    if (rows == 0 || columns == 0) return true;
    const std::size_t value_bytes = type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2;
    bytes = reach(gpu, address, ((stored_columns() - 1) * leading + stored_rows()) * value_bytes, uses);
    return bytes != nullptr && reinterpret_cast<std::uintptr_t>(address) % value_bytes == 0;
  }

  [[nodiscard]] double at(std::int64_t row, std::int64_t column, bool as_tf32) const {
    const std::int64_t index = is_transposed ? row * leading + column : column * leading + row;
    if (type == CUDA_R_64F) return reinterpret_cast<const double*>(bytes)[index];
    if (type == CUDA_R_16F) return static_cast<float>(reinterpret_cast<const Float16*>(bytes)[index]);
    if (type == CUDA_R_16BF) return static_cast<float>(reinterpret_cast<const BFloat16*>(bytes)[index]);
    const float value = reinterpret_cast<const float*>(bytes)[index];
    if (!as_tf32 || value != value) return value;
    return std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x1000U) & ~0x1fffU);
  }
};

template <class Wide>
struct Product {
  Matrix a;
  Matrix b;
  Matrix c;
  Wide alpha;
  Wide beta;
  bool as_tf32;

  bool operator()() const {
    const std::int64_t height = c.rows;
    std::vector<Wide> left(height * a.columns);
    for (std::int64_t k = 0; k < a.columns; ++k) {
      for (std::int64_t row = 0; row < height; ++row) left[k * height + row] = static_cast<Wide>(a.at(row, k, as_tf32));
    }
    const bool is_zero = beta == 0 && std::ranges::all_of(left, [](Wide value) { return value == 0; });
    std::vector<Wide> sums;
    for (std::int64_t column = 0; column < c.columns && height > 0; ++column) {
      Wide* const out = reinterpret_cast<Wide*>(c.bytes) + column * c.leading;
      // Each session's probe multiplies large matrices of zeros, which would take seconds under a sanitizer.
      if (is_zero && a.columns == 1 && b.at(0, column, as_tf32) == 0) {
        std::memset(out, 0, height * sizeof(Wide));
        continue;
      }
      sums.assign(height, 0);
      Wide* const sum = sums.data();
      for (std::int64_t k = 0; k < a.columns; ++k) {
        const auto right = static_cast<Wide>(b.at(k, column, as_tf32));
        const Wide* const terms = left.data() + k * height;
        for (std::int64_t row = 0; row < height; ++row) sum[row] += terms[row] * right;
      }
      for (std::int64_t row = 0; row < height; ++row) out[row] = alpha * sum[row] + (beta == 0 ? 0 : beta * out[row]);
    }
    return true;
  }
};

/// The rows of the manual's table that have a real result of 32 or 64 bits.
bool is_supported(cublasComputeType_t compute, cudaDataType inputs, cudaDataType output) {
  if (compute == CUBLAS_COMPUTE_64F) return inputs == CUDA_R_64F && output == CUDA_R_64F;
  if (compute == CUBLAS_COMPUTE_32F_FAST_TF32) return inputs == CUDA_R_32F && output == CUDA_R_32F;
  return compute == CUBLAS_COMPUTE_32F && output == CUDA_R_32F &&
         (inputs == CUDA_R_32F || inputs == CUDA_R_16F || inputs == CUDA_R_16BF);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cublasGetStatusString(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return "success";
  if (status == CUBLAS_STATUS_NOT_INITIALIZED) return "the library was not initialized";
  if (status == CUBLAS_STATUS_ALLOC_FAILED) return "the resource allocation failed";
  if (status == CUBLAS_STATUS_INVALID_VALUE) return "an unsupported value or parameter was passed to the function";
  if (status == CUBLAS_STATUS_ARCH_MISMATCH) return "the function requires a feature absent from the device";
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return "the requested functionality is not supported";
  return "the function failed to launch on the GPU";
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  static std::uintptr_t last_handle = 0;
  const Lock lock = lock_machine();
  if (fails("cublasCreate")) return CUBLAS_STATUS_ALLOC_FAILED;
  if (current_gpu() == no_gpu) return refuse(CUBLAS_STATUS_NOT_INITIALIZED, __func__, "no device was chosen");
  *handle = reinterpret_cast<cublasHandle_t>(last_handle += 8);
  blas_handles()[*handle] = {current_gpu()};
  return CUBLAS_STATUS_SUCCESS;
}

/// The manual says that this synchronises the device.
cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  Lock lock = lock_machine();
  if (const cublasStatus_t status = check_handle("cublasDestroy", handle)) return status;
  blas_handles().erase(handle);
  wait_for_gpu(current_gpu(), lock);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetVersion_v2(cublasHandle_t handle, int* version) {
  const Lock lock = lock_machine();
  *version = CUBLAS_VERSION;
  return check_handle("cublasGetVersion", handle);
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  const Lock lock = lock_machine();
  if (const cublasStatus_t status = check_handle("cublasSetStream", handle)) return status;
  blas_handles()[handle].stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
                            int n, int k, const void* alpha, const void* a_address, cudaDataType a_type, int a_leading,
                            const void* b_address, cudaDataType b_type, int b_leading, const void* beta,
                            void* c_address, cudaDataType c_type, int c_leading, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
  Lock lock = lock_machine();
  if (const cublasStatus_t status = check_handle(__func__, handle)) return status;
  Matrix a{a_address, a_type, m, k, a_leading, a_operation != CUBLAS_OP_N};
  Matrix b{b_address, b_type, k, n, b_leading, b_operation != CUBLAS_OP_N};
  Matrix c{c_address, c_type, m, n, c_leading, false};
  if (!a.has_valid_shape() || !b.has_valid_shape() || !c.has_valid_shape() || alpha == nullptr || beta == nullptr) {
    return refuse(CUBLAS_STATUS_INVALID_VALUE, __func__, "an extent, a leading dimension or a scalar is wrong");
  }
  if (a_type != b_type || !is_supported(compute, a_type, c_type) || algorithm != CUBLAS_GEMM_DEFAULT) {
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, __func__, "those types do not go together, or have no double");
  }
  if (a_type == CUDA_R_16BF && capability() < 8) {
    return refuse(CUBLAS_STATUS_ARCH_MISMATCH, __func__, "bfloat16 needs compute capability 8");
  }
  const int gpu = current_gpu();
  const std::shared_ptr<Lane> lane = lane_of(blas_handles()[handle].stream, gpu);
  if (!lane || lane->gpu != gpu || fault_of(gpu) != cudaSuccess) {
    return refuse(CUBLAS_STATUS_EXECUTION_FAILED, __func__,
                  "the stream is not one of this device's, or it has faulted");
  }
  Step step{.call = __func__};
  if (!a.find_bytes(gpu, step.uses) || !b.find_bytes(gpu, step.uses) || !c.find_bytes(gpu, step.uses)) {
    return refuse(CUBLAS_STATUS_INVALID_VALUE, __func__, "a matrix is misaligned, out of bounds, or not this GPU's");
  }
  if (compute == CUBLAS_COMPUTE_64F) {
    step.run = Product<double>{a, b, c, *static_cast<const double*>(alpha), *static_cast<const double*>(beta), false};
  } else {
    const bool as_tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32 && capability() >= 8;
    step.run = Product<float>{a, b, c, *static_cast<const float*>(alpha), *static_cast<const float*>(beta), as_tf32};
  }
  enqueue(lane, std::move(step), lock);
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace poseidon::doubles

const poseidon::cuda::Blas& poseidon::cuda::blas() {
  static const Blas calls{cublasCreate_v2,     cublasDestroy_v2,      cublasSetStream_v2,
                          cublasGetVersion_v2, cublasGetStatusString, cublasGemmEx};
  return calls;
}

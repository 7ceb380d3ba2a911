#include "core/cuda/products.h"

#include <algorithm>
#include <limits>

#include "core/math/tensor_view.h"

namespace poseidon::cuda {
namespace {

/// A 16-bit gradient is summed in float32, so many bytes of it at a time.
constexpr std::size_t band_bytes = 64 * mebibyte;

void check_blas(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw DriverError(std::string("cuBLAS failed in ") + call + ": " + blas().status_string(status));
}

cudaDataType blas_type(DType dtype) {
  if (is_half(dtype)) return dtype == DType::float16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == DType::float64 ? CUDA_R_64F : CUDA_R_32F;
}

int blas_extent(std::size_t extent) {
  if (extent > std::numeric_limits<int>::max()) throw DriverError("a matrix on the GPU has a side of 2^31 or more");
  return static_cast<int>(extent);
}

}  // namespace

Products::Products(cudaStream_t stream, int capability, std::int64_t* bad_index)
    : stream_(stream), capability_(capability), bad_index_(bad_index) {
  cublasHandle_t handle = nullptr;
  check_blas(blas().create(&handle), "cublasCreate");
  blas_.reset(handle);
  check_blas(blas().set_stream(handle, stream), "cublasSetStream");
}

int Products::blas_version() const {
  int version = 0;
  check_blas(blas().get_version(blas_.get(), &version), "cublasGetVersion");
  return version;
}

/// The product of two 16-bit values is exact in float32, so such factors can go to the tensor cores as they are.
/// Scaling would round them, so the pairs must share a scale, which the GEMM then applies.
DType Products::stack_type(std::span<const ScaledFactors> pairs, DType gradient) const {
  const DType first = pairs.front().factors.input.dtype;
  const bool are_alike = std::ranges::all_of(pairs, [&](const ScaledFactors& pair) {
    const auto& [x, dy] = pair.factors;
    return x.dtype == first && dy.dtype == first && pair.scale == pairs.front().scale;
  });
  const bool has_cores = first == DType::float16 || (first == DType::bfloat16 && capability_ >= 8);
  return are_alike && has_cores && gradient != DType::float64 ? first : sum_type(gradient);
}

std::byte* Products::stack(std::span<const ScaledFactors> pairs, ConstTensor Factors::*factor, bool scaled, DType dtype,
                           Scratch& scratch) {
  const auto width = static_cast<std::size_t>((pairs.front().factors.*factor).shape[1]);
  std::byte* const first = scratch.take(rows_in(pairs) * width * size_of(dtype));
  std::byte* next = first;
  for (const ScaledFactors& pair : pairs) {
    const ConstTensor& values = pair.factors.*factor;
    scale(stream_, {values.data, values.dtype}, {next, dtype}, values.count(), scaled ? pair.scale : 1, 1);
    next += values.count() * size_of(dtype);
  }
  return first;
}

void Products::linear(std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add, bool allow_tf32) {
  if (rows_in(pairs) == 0) {
    if (!add) check(cudaMemsetAsync(gradient.data, 0, gradient.size_bytes(), stream_), "cudaMemsetAsync");
    return;
  }
  const DType wide = sum_type(gradient.dtype);
  const DType stacked = stack_type(pairs, gradient.dtype);
  const std::byte* x = stack(pairs, &Factors::input, false, stacked, inputs_);
  const std::byte* dy = stack(pairs, &Factors::output_gradient, !is_half(stacked), stacked, outputs_);

  const auto height = static_cast<std::size_t>(gradient.shape[0]);
  const auto width = static_cast<std::size_t>(gradient.shape[1]);
  const auto multiply = [&]<class Wide>(Wide alpha, cublasComputeType_t compute, Range rows, void* out) {
    const Wide beta = add ? 1 : 0;
    // cuBLAS reads by columns, so it sees every matrix transposed, and computes the gradient's transpose xᵀdy.
    check_blas(blas().gemm(blas_.get(), CUBLAS_OP_N, CUBLAS_OP_T, blas_extent(width), blas_extent(rows.size()),
                           blas_extent(rows_in(pairs)), &alpha, x, blas_type(stacked), blas_extent(width),
                           dy + rows.begin * size_of(stacked), blas_type(stacked), blas_extent(height), &beta, out,
                           blas_type(wide), blas_extent(width), compute, CUBLAS_GEMM_DEFAULT),
               "cublasGemmEx");
  };
  if (wide == DType::float64) return multiply(1.0, CUBLAS_COMPUTE_64F, {0, height}, gradient.data);

  const auto alpha = static_cast<float>(is_half(stacked) ? pairs.front().scale : 1);
  const bool rounds = allow_tf32 && stacked == DType::float32 && capability_ >= 8;
  const cublasComputeType_t compute = rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  if (gradient.dtype == wide) return multiply(alpha, compute, {0, height}, gradient.data);

  // Bands start at multiples of 64 rows, which keeps dy aligned for the fastest kernels.
  const std::size_t band_rows = std::max<std::size_t>(band_bytes / sizeof(float) / width / 64, 1) * 64;
  for (std::size_t row = 0; row < height; row += band_rows) {
    const Range rows{row, std::min(row + band_rows, height)};
    const std::size_t count = rows.size() * width;
    void* band = bytes_of(gradient, {row * width, rows.end * width}).data();
    auto* sums = sums_.take<float>(count);
    if (add) scale(stream_, {band, gradient.dtype}, {sums, wide}, count, 1, 1);
    multiply(alpha, compute, rows, sums);
    scale(stream_, {sums, wide}, {band, gradient.dtype}, count, 1, 1);
  }
}

void Products::embedding(std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add) {
  if (!add) check(cudaMemsetAsync(gradient.data, 0, gradient.size_bytes(), stream_), "cudaMemsetAsync");
  const std::size_t rows = rows_in(pairs);
  if (rows == 0) return;
  if (gradient.shape[0] > key_limit || rows > key_limit) {
    throw DriverError("an embedding on the GPU has 2^32 or more rows, in its table or in one step");
  }
  auto* keys = inputs_.take<std::uint64_t>(2 * rows);
  std::size_t first = 0;
  for (const ScaledFactors& pair : pairs) {
    const ConstTensor& indices = pair.factors.input;
    make_keys(stream_, {indices.data, indices.dtype}, indices.count(), first, gradient.shape[0], keys, bad_index_);
    first += indices.count();
  }
  const DType wide = sum_type(gradient.dtype);
  std::byte* terms = stack(pairs, &Factors::output_gradient, true, wide, outputs_);
  add_rows(stream_, sort_keys(stream_, keys, keys + rows, rows), rows, {terms, wide}, {gradient.data, gradient.dtype},
           gradient.shape[1]);
}

}  // namespace poseidon::cuda

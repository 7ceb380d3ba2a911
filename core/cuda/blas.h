// The few calls of cuBLAS that Poseidon makes. They are the same in versions 12 and 13, so they are looked up in
// whichever the process has, and one build serves beside a framework for either.
#pragma once

#include <cublas_v2.h>

namespace poseidon::cuda {

struct Blas {
  decltype(&cublasCreate_v2) create;
  decltype(&cublasDestroy_v2) destroy;
  decltype(&cublasSetStream_v2) set_stream;
  decltype(&cublasGetVersion_v2) get_version;
  decltype(&cublasGetStatusString) status_string;
  cublasStatus_t (*gemm)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*, const void*,
                         cudaDataType, int, const void*, cudaDataType, int, const void*, void*, cudaDataType, int,
                         cublasComputeType_t, cublasGemmAlgo_t);
};

/// Throws if there is no cuBLAS.
const Blas& blas();

}  // namespace poseidon::cuda

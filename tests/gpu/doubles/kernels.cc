// The product's kernels, as plain C++.
#include "core/cuda/kernels.cu"
#include "core/cuda/code_kernels.cu"

// Marks a function that the host's code and the GPU's kernels both compile. Its header keeps to C++17.
#pragma once

#ifdef __CUDACC__
#define POSEIDON_ANYWHERE __device__ inline
#else
#define POSEIDON_ANYWHERE inline
#endif

// Marks a kernel: one copy is made for each kind of CPU, with everything that it calls compiled into it.
#pragma once

// The loader picks the copy before ThreadSanitizer has started, which would crash.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define POSEIDON_VECTORISED __attribute__((flatten, target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define POSEIDON_VECTORISED __attribute__((flatten))
#endif

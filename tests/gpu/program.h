// What a test needs to act as the user's program, alike on the doubles and on a real GPU. A failure throws `Error`.
#pragma once

#include <poseidon/error.h>
#include <poseidon/gpu.h>

#include <cstddef>

#include "core/base/bytes.h"

namespace poseidon::test {

/// 0 if there is no driver or no GPU.
POSEIDON_API int count_gpus();
POSEIDON_API bool gpu_is_double();

/// It has no implicit order with the null stream, and lasts as long as the process.
POSEIDON_API Stream new_stream(int gpu);

/// Usable at once on any stream, and full of NaN. Null for 0 bytes.
POSEIDON_API std::byte* allocate_on_gpu(int gpu, std::size_t size_bytes);
/// In stream order.
POSEIDON_API void free_on_gpu(std::byte* device, Stream stream);

/// Takes a copy of `host` now, and only queues the write.
POSEIDON_API void upload(ConstBytes host, std::byte* device, Stream stream);
/// Waits for that stream alone.
POSEIDON_API void download(const std::byte* device, Bytes host, Stream stream);

}  // namespace poseidon::test

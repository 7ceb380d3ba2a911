// The user's program on the doubles. It leaves the current device alone, and FAKE_CUDA_FAIL does not count its calls.
#include "tests/gpu/program.h"

#include <algorithm>

#include "tests/gpu/doubles/settings.h"
#include "tests/gpu/doubles/streams.h"

namespace poseidon::test {
namespace {

void require(bool condition, const char* otherwise) {
  if (!condition) throw Error(std::string("the test's own CUDA call failed: ") + otherwise);
}

void require_gpu(int gpu) { require(gpu >= 0 && gpu < count_gpus(), "there is no such GPU"); }

std::shared_ptr<doubles::Lane> lane_for(const void* device, Stream stream) {
  const auto block = doubles::block_at(device);
  auto lane = doubles::lane_of(stream, std::max(block ? block->gpu : doubles::current_gpu(), 0));
  require(lane != nullptr, "there is no such stream");
  return lane;
}

std::byte* reach_all(const doubles::Lane& lane, const void* device, std::size_t size_bytes, doubles::Step& step) {
  std::byte* const bytes = doubles::reach(lane.gpu, device, size_bytes, step.uses);
  require(bytes != nullptr, "the memory is out of bounds, freed, or not on the stream's GPU");
  return bytes;
}

}  // namespace

int count_gpus() { return std::max(doubles::gpu_count(), 0); }

bool gpu_is_double() { return true; }

Stream new_stream(int gpu) {
  require_gpu(gpu);
  const doubles::Lock lock = doubles::lock_machine();
  return doubles::new_lane(gpu, false);
}

std::byte* allocate_on_gpu(int gpu, std::size_t size_bytes) {
  if (size_bytes == 0) return nullptr;
  require_gpu(gpu);
  const doubles::Lock lock = doubles::lock_machine();
  const auto block = doubles::new_block(gpu, size_bytes);
  require(block != nullptr, "out of memory");
  block->is_usable = true;
  return block->address;
}

void free_on_gpu(std::byte* device, Stream stream) {
  if (device == nullptr) return;
  doubles::Lock lock = doubles::lock_machine();
  require(doubles::enqueue_free(lane_for(device, stream), device, lock) == cudaSuccess, "there is nothing to free");
}

void upload(ConstBytes host, std::byte* device, Stream stream) {
  if (host.empty()) return;
  doubles::Lock lock = doubles::lock_machine();
  const auto lane = lane_for(device, stream);
  doubles::Step step{.call = "the test's upload"};
  step.run = [to = reach_all(*lane, device, host.size(), step), copy = ByteString(host.begin(), host.end())] {
    return std::memcpy(to, copy.data(), copy.size()) != nullptr;
  };
  doubles::enqueue(lane, std::move(step), lock);
}

void download(const std::byte* device, Bytes host, Stream stream) {
  doubles::Lock lock = doubles::lock_machine();
  const auto lane = lane_for(device, stream);
  if (!host.empty()) {
    doubles::Step step{.call = "the test's download"};
    step.run = [from = reach_all(*lane, device, host.size(), step), host] {
      return std::memcpy(host.data(), from, host.size()) != nullptr;
    };
    doubles::enqueue(lane, std::move(step), lock);
  }
  doubles::wait_for(doubles::end_of(lane), lock);
  require(doubles::fault_of(lane->gpu) == cudaSuccess, "an illegal memory access was encountered");
}

}  // namespace poseidon::test

#include "core/gpu/gpu_device.h"

#include <fmt/core.h>

namespace poseidon {

GpuDevice::GpuDevice(int index, std::function<void()> wake, double patience_s)
    : index_(index), driver_(cuda_module().open(index)), thread_(*driver_, std::move(wake), patience_s) {}

void GpuDevice::check_holds(const ConstTensor& tensor, std::string_view what) {
  if (tensor.count() == 0 || driver_->holds(tensor.data)) return;
  throw Error(fmt::format("{} is not on GPU {}, where its model is", what, index_));
}

Task GpuDevice::rebuild_aside(Executor& /*executor*/, FactorKind kind, std::vector<ScaledFactors> pairs,
                              Tensor gradient, bool allow_tf32) {
  return thread_.run(Queue::work, [this, kind, pairs = std::move(pairs), gradient = std::move(gradient), allow_tf32] {
    driver_->rebuild(kind, pairs, gradient, /*add=*/false, allow_tf32);
  });
}

Task GpuDevice::copy_each_aside(std::vector<Copy> copies) {
  return thread_.run(Queue::upload, [this, copies = std::move(copies)] { driver_->copy_each(copies, Queue::upload); });
}

Task GpuDevice::reserve(Buffer& buffer, std::size_t size_bytes) {
  if (buffer.fits(size_bytes)) {
    buffer.resize(size_bytes);
    co_return;
  }
  const auto moved = std::make_shared<Buffer>(std::move(buffer));
  Task allocation = thread_.run(Queue::upload, [this, moved, size_bytes] {
    *moved = Buffer(task_memory_);
    moved->resize(size_bytes);
  });
  co_await allocation;
  buffer = std::move(*moved);
}

Task GpuDevice::on_host(Bytes bytes, Access access, std::function<Task(Bytes)> use) {
  const auto pinned = std::make_shared<Buffer>(pinned_memory_);
  Task download = thread_.run(Queue::download, [this, pinned, bytes, access] {
    pinned->resize(bytes.size());
    if (access != Access::write) driver_->copy(bytes, pinned->bytes(), Queue::download);
  });
  co_await download;
  Task task = use(pinned->bytes());
  co_await task;
  if (access == Access::read) co_return;
  Task upload =
      thread_.run(Queue::upload, [this, pinned, bytes] { driver_->copy(pinned->bytes(), bytes, Queue::upload); });
  co_await upload;
}

}  // namespace poseidon

// The benchmark's own use of a GPU. It goes through Poseidon's module, so the program builds without CUDA too.
#pragma once

#include <poseidon/poseidon.h>

#include <cstdlib>
#include <span>
#include <string>

#include "core/device/driver.h"

class GpuValues {
 public:
  GpuValues(poseidon::Session& session, std::span<float> host)
      : session_(session), host_(std::as_writable_bytes(host)), index_(session.take_gpu()) {
    // Where GPUs are too few, NCCL is told that each worker has a host of its own.
    if (poseidon::cuda_module().count_gpus() < session.local_size()) {
      setenv("NCCL_HOSTID", std::to_string(session.rank()).c_str(), 1);
    }
    driver_ = poseidon::cuda_module().open(index_);
    device_ = {driver_->allocate(host_.size(), queue), host_.size()};
    pinned_ = {driver_->allocate_pinned(host_.size()), host_.size()};
  }

  [[nodiscard]] poseidon::Gpu gpu() const { return {index_}; }
  [[nodiscard]] poseidon::Tensor tensor() const {
    return {device_.data(), poseidon::DType::float32, {static_cast<std::int64_t>(device_.size() / sizeof(float))}};
  }

  void upload() {
    std::ranges::copy(host_, pinned_.begin());
    driver_->copy(pinned_, device_, queue);
    finish(queue);
  }

  void download() {
    driver_->follow(nullptr);
    finish(poseidon::Queue::work);
    driver_->copy(device_, pinned_, queue);
    finish(queue);
    std::ranges::copy(pinned_, host_.begin());
  }

  /// One plain ncclAllReduce, with this thread spinning until it is over.
  void nccl_allreduce() {
    if (!nccl_) {
      poseidon::ByteString id = driver_->new_nccl_id();
      session_.broadcast({id.data(), poseidon::DType::uint8, {std::ssize(id)}});
      nccl_ = driver_->connect(id, session_.rank(), session_.size());
      await_nccl();
    }
    nccl_->allreduce(tensor());
    await_nccl();
    finish(queue);
  }

 private:
  static constexpr poseidon::Queue queue = poseidon::Queue::traffic;

  void await_nccl() {
    while (!nccl_->is_ready()) continue;
  }

  void finish(poseidon::Queue which) {
    for (poseidon::Driver::Event event = driver_->record_event(which); !driver_->has_passed(event);) {
      if (nccl_) nccl_->is_ready();
    }
  }

  poseidon::Session& session_;
  poseidon::Bytes host_;
  int index_;
  std::unique_ptr<poseidon::Driver> driver_;
  std::unique_ptr<poseidon::Nccl> nccl_;
  poseidon::Bytes device_;
  poseidon::Bytes pinned_;
};

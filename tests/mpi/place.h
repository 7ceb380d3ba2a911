// Lets one test run in host memory and on GPUs. On a GPU it acts as a program should: through a stream of its own.
#pragma once

#include <poseidon/poseidon.h>

#include <cstdlib>
#include <memory>
#include <optional>

#include "core/math/tensor_view.h"
#include "tests/gpu/program.h"
#include "tests/values.h"

namespace poseidon::test {

enum class Where : std::uint8_t { host, own_gpu, shared_gpu };

/// Values that lie where their model does.
class Placed {
 public:
  Placed(Values values, const std::optional<Gpu>& gpu) : values_(std::move(values)), gpu_(gpu) {
    if (!gpu) return;
    const auto release = [stream = gpu->stream](std::byte* memory) { free_on_gpu(memory, stream); };
    memory_.reset(allocate_on_gpu(gpu->index, values_.view().size_bytes()), release);
    assign(values_);
  }

  [[nodiscard]] Tensor view() {
    return gpu_ ? Tensor(memory_.get(), values_.view().dtype, values_.view().shape) : values_.view();
  }

  /// On a GPU this is only queued.
  void assign(const Values& values) {
    if (gpu_) return upload(bytes_of(values.view()), memory_.get(), gpu_->stream);
    std::ranges::copy(bytes_of(values.view()), bytes_of(values_.view()).begin());
  }
  void fill(double value) { assign(Values::filled(values_.view().dtype, values_.view().shape, value)); }

  /// Overwrites it now, as whoever gets the memory next would.
  void spoil() {
    std::memset(values_.view().data, 0xff, values_.view().size_bytes());
    if (gpu_) assign(values_);
    fetch();
  }

  const Values& fetch() {
    if (gpu_) download(memory_.get(), bytes_of(values_.view()), gpu_->stream);
    return values_;
  }
  [[nodiscard]] std::vector<double> doubles() { return fetch().doubles(); }

 private:
  Values values_;
  std::optional<Gpu> gpu_;
  std::shared_ptr<std::byte> memory_;
};

class Place {
 public:
  Place(Session& session, Where where) : session_(session) {
    if (where == Where::host) return;
    // Where GPUs are too few, NCCL is told that each worker has a host of its own.
    if (where == Where::own_gpu && count_gpus() < session.size()) {
      setenv("NCCL_HOSTID", std::to_string(session.rank()).c_str(), 1);
    } else {
      unsetenv("NCCL_HOSTID");
    }
    const int index = where == Where::own_gpu ? session.take_gpu() : 0;
    gpu = {index, new_stream(index)};
  }

  [[nodiscard]] Model add_model(std::vector<Parameter> parameters) const {
    return gpu ? session_.add_model(std::move(parameters), *gpu) : session_.add_model(std::move(parameters));
  }
  [[nodiscard]] Stream stream() const { return gpu ? gpu->stream : nullptr; }

  [[nodiscard]] Placed put(Values values) const { return {std::move(values), gpu}; }
  [[nodiscard]] Placed filled(DType dtype, const Shape& shape, double value) const {
    return put(Values::filled(dtype, shape, value));
  }

  std::optional<Gpu> gpu;

 private:
  Session& session_;
};

}  // namespace poseidon::test

#include "core/gpu/gpu_arithmetic.h"

#include <algorithm>
#include <thread>

#include "core/base/clock.h"

namespace poseidon {
namespace {

/// The runs, with their codes at those offsets in the staging.
template <class Run>
std::vector<Run> staged(std::vector<Run> runs, const std::vector<std::size_t>& offsets, Bytes staging) {
  for (std::size_t index = 0; Run & run : runs) run.code = staging.subspan(offsets[index++], run.code.size());
  return runs;
}

}  // namespace

std::span<float> GpuArithmetic::scratch(std::size_t count) {
  if (scratch_.bytes().size() < count * sizeof(float)) scratch_.resize_for<float>(count);
  return {reinterpret_cast<float*>(scratch_.bytes().data()), count};
}

std::size_t GpuArithmetic::add_input(ConstBytes bytes) {
  ByteString& inputs = batch_->inputs;
  inputs.insert(inputs.end(), bytes.begin(), bytes.end());
  return inputs.size() - bytes.size();
}

std::size_t GpuArithmetic::add_output(Bytes bytes) {
  const std::size_t offset = (batch_->output_bytes + sizeof(double) - 1) / sizeof(double) * sizeof(double);
  batch_->outputs.emplace_back(offset, bytes);
  batch_->output_bytes = offset + bytes.size();
  return offset;
}

void GpuArithmetic::zero(Bytes bytes) {
  batch_->calls.emplace_back([this, bytes](const Staging& /*staging*/) { driver_.zero(bytes, queue_); });
}

void GpuArithmetic::convert(const ConstTensor& from, const Tensor& to, double scale) {
  batch_->calls.emplace_back(
      [this, from, to, scale](const Staging& /*staging*/) { driver_.scale(from, to, scale, 1, queue_); });
}

void GpuArithmetic::apply(SplitAction action, std::span<const Split> splits, std::span<double> results) {
  if (splits.empty()) return;
  const std::size_t offset = add_output(std::as_writable_bytes(results));
  batch_->calls.emplace_back([=, this, own = std::vector(splits.begin(), splits.end())](const Staging& staging) {
    driver_.apply(action, own, results.empty() ? nullptr : reinterpret_cast<double*>(&staging.outputs[offset]), queue_);
  });
}

void GpuArithmetic::quantise(Fit fit, std::uint32_t salt, std::span<const RunToCode> runs) {
  std::vector<std::size_t> offsets;
  for (const RunToCode& run : runs) offsets.push_back(add_output(run.code));
  batch_->calls.emplace_back([=, this, own = std::vector(runs.begin(), runs.end())](const Staging& staging) {
    driver_.quantise(fit, salt, staged(own, offsets, staging.outputs), queue_);
  });
}

void GpuArithmetic::add_dequantised(float weight, std::span<const RunToDecode> runs) {
  std::vector<std::size_t> offsets;
  for (const RunToDecode& run : runs) offsets.push_back(add_input(run.code));
  batch_->calls.emplace_back([=, this, own = std::vector(runs.begin(), runs.end())](const Staging& staging) {
    driver_.add_dequantised(weight, staged(own, offsets, staging.inputs), queue_);
  });
}

void GpuArithmetic::carry_error(ConstBytes own, std::span<const float> fresh, std::span<float> error) {
  batch_->calls.emplace_back([=, this](const Staging& /*staging*/) { driver_.carry_error(own, fresh, error, queue_); });
}

void GpuArithmetic::queue_all(Batch& batch) {
  const std::size_t size_bytes = batch.output_bytes + batch.inputs.size();
  const auto cut = [&](Bytes all) { return Staging{all.subspan(batch.output_bytes), all.first(batch.output_bytes)}; };
  batch.pinned = Buffer(pinned_memory_);
  const Staging on_host = cut(batch.pinned.resize(size_bytes));
  std::ranges::copy(batch.inputs, on_host.inputs.begin());
  Buffer memory(memory_);
  const Staging on_gpu = cut(memory.resize(size_bytes));
  driver_.copy(on_host.inputs, on_gpu.inputs, queue_);
  for (const auto& call : batch.calls) call(on_gpu);
  driver_.copy(on_gpu.outputs, on_host.outputs, queue_);
}

Task GpuArithmetic::run(std::shared_ptr<Batch> batch) {
  if (batch->calls.empty()) co_return;
  Task on_gpu = thread_.run(queue_, [this, batch] { queue_all(*batch); });
  co_await on_gpu;
  batch->deliver();
}

void GpuArithmetic::finish_alone(double patience_s) {
  const std::shared_ptr<Batch> batch = std::exchange(batch_, std::make_shared<Batch>());
  queue_all(*batch);
  const auto start = Clock::now();
  for (auto* const event = driver_.record_event(queue_); !driver_.has_passed(event);) {
    if (seconds_since(start) > patience_s) throw DriverError("the GPU has not finished its work ('timeout')");
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  batch->deliver();
}

void GpuArithmetic::Batch::deliver() const {
  for (const auto& [offset, bytes] : outputs) {
    std::ranges::copy(pinned.bytes().subspan(offset, bytes.size()), bytes.begin());
  }
}

}  // namespace poseidon

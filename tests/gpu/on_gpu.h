// The fixture of the driver's tests: a driver for GPU 0, and a stream and memory of the program's own.
#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <ctime>
#include <string>
#include <vector>

#include "core/device/driver.h"
#include "core/math/tensor_view.h"
#include "tests/gpu/program.h"
#include "tests/values.h"

namespace poseidon::test {

class OnGpu : public testing::Test {
 public:
  void SetUp() override {
    if (count_gpus() == 0) GTEST_SKIP() << "There is no GPU to test on, or no driver for it";
    driver = cuda_module().open(0);
    stream = new_stream(0);
  }

  void TearDown() override {
    for (const char* name : variables_) unsetenv(name);
    driver.reset();
    for (std::byte* memory : allocations_) free_on_gpu(memory, stream);
  }

  /// Until the test ends.
  void set_variable(const char* name, const std::string& value) {
    setenv(name, value.c_str(), 1);
    variables_.push_back(name);
  }

  std::byte* allocate(std::size_t size_bytes) { return allocations_.emplace_back(allocate_on_gpu(0, size_bytes)); }

  /// A copy on the GPU, so many bytes into its allocation, that `Queue::work` may use.
  Bytes put(ConstBytes host, std::size_t offset_bytes = 0) {
    std::byte* const device = allocate(offset_bytes + host.size()) + offset_bytes;
    upload(host, device, stream);
    driver->follow(stream);
    return {device, host.size()};
  }

  Tensor put(const Values& values) {
    const ConstTensor host = values.view();
    return {put(bytes_of(host)).data(), host.dtype, host.shape};
  }

  /// What `Queue::work` leaves there.
  Values get(const Tensor& device) {
    Values values(device.dtype, device.shape);
    driver->lead(stream);
    download(bytes_of(device).data(), bytes_of(values.view()), stream);
    return values;
  }

  static void wait_until(const auto& is_done) {
    constexpr std::time_t patience_s = 60;
    for (const std::time_t start = std::time(nullptr); !is_done(); usleep(50)) {
      if (std::time(nullptr) - start > patience_s) throw Error("the test has waited in vain");
    }
  }

  void finish(Queue queue) {
    wait_until([this, event = driver->record_event(queue)] { return driver->has_passed(event); });
  }

  static testing::AssertionResult fails_with(const std::string& text, const auto& action) {
    try {
      action();
    } catch (const DriverError& error) {
      if (std::string_view(error.what()).find(text) != std::string_view::npos) return testing::AssertionSuccess();
      return testing::AssertionFailure() << "\"" << text << "\" is not in: " << error.what();
    }
    return testing::AssertionFailure() << "nothing failed with \"" << text << "\"";
  }

  static constexpr DType floating_types[] = {DType::float32, DType::float64, DType::float16, DType::bfloat16};

  std::unique_ptr<Driver> driver;
  Stream stream = nullptr;
  std::mt19937_64 generator{7};

 private:
  std::vector<const char*> variables_;
  std::vector<std::byte*> allocations_;
};

/// For what only the doubles can be made to do.
template <class Fixture>
class OnDoubles : public Fixture {
 public:
  void SetUp() override {
    if (!gpu_is_double()) GTEST_SKIP() << "Only the doubles can do this";
    Fixture::SetUp();
  }
};

}  // namespace poseidon::test

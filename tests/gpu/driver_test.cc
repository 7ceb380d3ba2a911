// The driver's memory, order and element-wise kernels, and that the doubles are as strict as the other tests assume.
#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include "tests/gpu/on_gpu.h"

namespace poseidon::test {
namespace {

class GpuDriver : public OnGpu {
 protected:
  ByteString random_bytes(std::size_t size_bytes) {
    ByteString bytes(size_bytes);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(generator());
    return bytes;
  }

  std::uint64_t* pinned_words(std::size_t count) {
    return new (driver->allocate_pinned(count * sizeof(std::uint64_t))) std::uint64_t[count]{};
  }

  /// The program writes, Poseidon doubles the values, and the program reads, with no wait on the host.
  bool doubles_in_order(Stream caller, std::int64_t count) {
    const Values ones = Values::filled(DType::float32, {count}, 1);
    const Tensor device(allocate(count * sizeof(float)), DType::float32, {count});
    Values result(DType::float32, {count});
    upload(bytes_of(ones.view()), bytes_of(device).data(), caller);
    driver->follow(caller);
    driver->scale(device, device, 2, 1, Queue::work);
    driver->lead(caller);
    download(bytes_of(device).data(), bytes_of(result.view()), caller);
    return result.doubles() == std::vector<double>(count, 2);
  }

  static constexpr std::size_t odd_sizes[] = {1, 3, 4, 7, 64, 65, 4099, 100'003};
};

using DoubleDriver = OnDoubles<GpuDriver>;
using DoubleDriverDeathTest = DoubleDriver;

TEST_F(GpuDriver, RefusesAGpuThatIsNotThere) {
  EXPECT_EQ(cuda_module().count_gpus(), count_gpus());
  EXPECT_THROW(cuda_module().open(count_gpus()), Error);
  EXPECT_THROW(cuda_module().open(-1), Error);
}

TEST_F(GpuDriver, HoldsOnlyItsOwnMemory) {
  const ByteString pageable(8);
  std::byte* const own = driver->allocate(100, Queue::work);
  EXPECT_TRUE(driver->holds(own));
  EXPECT_TRUE(driver->holds(allocate(100) + 99));
  EXPECT_FALSE(driver->holds(pageable.data()));
  EXPECT_FALSE(driver->holds(driver->allocate_pinned(8)));
  driver->release(own, Queue::work);
  if (count_gpus() == 1) return;
  const std::unique_ptr<Driver> other = cuda_module().open(1);
  EXPECT_FALSE(other->holds(allocate(100)));
  EXPECT_NE(other->bus_id(), driver->bus_id());
}

TEST_F(GpuDriver, CopiesAndZeroesAcrossQueues) {
  ByteString expected = random_bytes(1001);
  const Bytes in(driver->allocate_pinned(1001), 1001);
  const Bytes out(driver->allocate_pinned(1001), 1001);
  std::ranges::copy(expected, in.begin());
  driver->adopt_thread();
  const Bytes device(driver->allocate(1001, Queue::upload), 1001);
  driver->copy(in, device, Queue::upload);
  finish(Queue::upload);
  driver->zero(device.subspan(3, 500), Queue::traffic);
  finish(Queue::traffic);
  driver->copy(device, out, Queue::download);
  finish(Queue::download);
  driver->release(device.data(), Queue::work);
  std::fill_n(expected.begin() + 3, 500, std::byte{0});
  EXPECT_TRUE(std::ranges::equal(out, expected));
}

TEST_F(GpuDriver, FollowsAndLeadsTheCallersStream) {
  for (const Stream caller : {stream, Stream{}}) EXPECT_TRUE(doubles_in_order(caller, 1 << 20));
}

TEST_F(GpuDriver, ScalesBetweenAllTypes) {
  for (const DType from : floating_types) {
    for (const DType to : floating_types) {
      for (const std::int64_t count : {0, 1, 257, 4099}) {
        const Values values = Values::random(from, {count}, generator);
        const Tensor source = put(values);
        // One value into its allocation, so that it is aligned for its type and no more.
        const Tensor shifted(allocate((count + 1) * size_of(to)) + size_of(to), to, {count});
        const Tensor target = from == to && count == 257 ? source : shifted;
        driver->scale(source, target, 5, 3, Queue::work);
        Reference reference(count);
        reference.add_dense(values, 5.0 / 3);
        EXPECT_LE(reference.error_of(get(target)), 1) << describe(source) << " to " << name_of(to);
      }
    }
  }
}

TEST_F(GpuDriver, ComparesAtAnySizeAndAlignment) {
  std::uint64_t* const differs = pinned_words(1);
  const auto compare = [&](ConstBytes a, ConstBytes b, std::uint64_t before) {
    *differs = before;
    driver->compare(a, b, differs);
    finish(Queue::work);
    return *differs;
  };
  EXPECT_EQ(compare({}, {}, 0), 0);
  for (const std::size_t size : odd_sizes) {
    const ByteString bytes = random_bytes(size);
    const Bytes original = put(bytes);
    for (std::size_t offset = 0; offset < 4; ++offset) {
      EXPECT_EQ(compare(original, put(bytes, offset), 7), 7) << size << " bytes at " << offset;
      ByteString flipped = bytes;
      flipped[(size - 1) * offset / 3] ^= std::byte{0x80} >> offset;
      EXPECT_EQ(compare(original, put(flipped, offset), 0), 1) << size << " bytes at " << offset;
    }
  }
}

TEST_F(GpuDriver, ChecksumsSeeEveryBitAndItsPlaceButNotTheAlignment) {
  std::uint64_t* const sums = pinned_words(7);
  for (const std::size_t size : odd_sizes) {
    const ByteString bytes = random_bytes(size);
    ByteString first_flipped = bytes;
    first_flipped.front() ^= std::byte{1};
    ByteString last_flipped = bytes;
    last_flipped.at(size - 1) ^= std::byte{0x80};
    ByteString swapped = bytes;
    if (size >= 8) std::swap_ranges(swapped.begin(), swapped.begin() + 4, swapped.begin() + 4);
    const ConstBytes runs[] = {put(bytes),         put(bytes, 1),     put(bytes, 2), put(bytes, 3),
                               put(first_flipped), put(last_flipped), put(swapped)};
    driver->checksum(runs, sums);
    finish(Queue::work);
    for (std::size_t run = 1; run < 7; ++run) {
      EXPECT_EQ(sums[run] == sums[0], run < 4 || (run == 6 && size < 8)) << size << " bytes, run " << run;
    }
  }
}

TEST_F(GpuDriver, CopiesAndSumsMoreRunsThanOneKernelTakes) {
  constexpr std::size_t count = 300;
  constexpr std::size_t stride = 1024;
  const ByteString source = random_bytes(count * stride);
  ByteString expected(source.size());
  const Bytes from = put(source);
  const Bytes to = put(expected);
  std::vector<Copy> copies;
  std::vector<ConstBytes> runs;
  for (std::size_t run = 0; run < count; ++run) {
    const std::size_t unit = std::size_t{1} << run % 3 * 2;
    const auto random_units = [&](std::size_t most) { return generator() % most * unit; };
    const std::size_t size = random_units(60);
    const std::size_t first = run * stride + random_units(4);
    const std::size_t target = run * stride + random_units(4);
    std::copy_n(&source[first], size, &expected[target]);
    copies.push_back({from.subspan(first, size), to.subspan(target, size)});
    runs.push_back(copies.back().from);
    runs.emplace_back(copies.back().to);
  }
  driver->copy_each(copies, Queue::work);
  std::uint64_t* const sums = pinned_words(runs.size() + 1);
  driver->checksum(runs, sums);
  driver->checksum({&runs.back(), 1}, sums + runs.size());
  const Values found = get({to.data(), DType::uint8, {std::ssize(to)}});
  EXPECT_TRUE(std::ranges::equal(bytes_of(found.view()), expected));
  for (std::size_t run = 0; run < runs.size(); run += 2) {
    EXPECT_EQ(sums[run], sums[run + 1]) << run;
    EXPECT_EQ(sums[run] == 0, runs[run].empty()) << run;
  }
  EXPECT_EQ(sums[runs.size()], sums[runs.size() - 1]);
}

TEST_F(DoubleDriver, TriesAnAllocationAgainOnceTheFrameworkHasMadeRoom) {
  set_variable("FAKE_CUDA_FAIL", "cudaMallocAsync:1");
  cuda_module().when_out_of_memory([]() noexcept { unsetenv("FAKE_CUDA_FAIL"); });
  std::byte* const memory = driver->allocate(8, Queue::work);
  cuda_module().when_out_of_memory(nullptr);
  EXPECT_TRUE(driver->holds(memory));
  driver->release(memory, Queue::work);
}

TEST_F(DoubleDriver, NamesTheCallThatFailed) {
  const Tensor square = put(Values::filled(DType::float32, {2, 2}, 1));
  const ScaledFactors pair{{square, square}};
  const Bytes bytes = bytes_of(square);
  const auto expect_named = [&](const std::string& call, const auto& action) {
    set_variable("FAKE_CUDA_FAIL", call + ":1");
    EXPECT_TRUE(fails_with(call, action));
  };
  expect_named("cudaMallocAsync", [&] { return driver->allocate(8, Queue::work); });
  expect_named("cudaHostAlloc", [&] { return driver->allocate_pinned(8); });
  expect_named("cudaMemcpyAsync", [&] { driver->copy(bytes.first(8), bytes.last(8), Queue::work); });
  expect_named("cudaMemsetAsync", [&] { driver->zero(bytes, Queue::work); });
  expect_named("cudaEventRecord", [&] { return driver->record_event(Queue::work); });
  expect_named("cudaStreamWaitEvent", [&] { driver->lead(stream); });
  expect_named("cublasGemmEx", [&] { driver->rebuild(FactorKind::linear, {&pair, 1}, square, false, false); });
  expect_named("cublasCreate", [&] { return cuda_module().open(0); });
  expect_named("ncclGetUniqueId", [&] { return driver->new_nccl_id(); });
  set_variable("FAKE_CUDA_FAIL", "cudaLaunchKernel:2");
  driver->scale(square, square, 1, 1, Queue::work);
  EXPECT_TRUE(fails_with("a kernel launch", [&] { driver->scale(square, square, 1, 1, Queue::work); }));
  set_variable("FAKE_CUDA_FAIL", "cudaEventQuery:1");
  EXPECT_TRUE(fails_with("queued earlier", [&] { finish(Queue::work); }));
  set_variable("FAKE_CUDA_GPUS", "0");
  EXPECT_THROW(cuda_module().count_gpus(), Error);
}

TEST_F(DoubleDriver, AMissingWaitGivesWrongValues) {
  for (const char* wait : {"follow", "lead"}) {
    set_variable("FAKE_CUDA_BREAK", wait);
    EXPECT_FALSE(doubles_in_order(stream, 10)) << wait;
  }
}

TEST_F(DoubleDriver, RefusesPageableMemoryAndOverruns) {
  ByteString pageable(8);
  const Bytes device(allocate(8), 8);
  EXPECT_TRUE(fails_with("invalid argument", [&] { driver->copy(device, pageable, Queue::download); }));
  EXPECT_TRUE(fails_with("invalid argument", [&] { driver->zero({device.data(), 9}, Queue::work); }));
}

TEST_F(DoubleDriver, CanTakeHostMemoryForTheGpus) {
  set_variable("FAKE_CUDA_UNIFIED", "1");
  float value = 3;
  const Tensor tensor(&value, {1});
  EXPECT_TRUE(driver->holds(&value));
  driver->follow(nullptr);
  driver->scale(tensor, tensor, 2, 1, Queue::work);
  EXPECT_EQ(value, 3);
  driver->lead(nullptr);
  EXPECT_EQ(value, 6);
}

TEST_F(DoubleDriverDeathTest, TheHostCannotReadDeviceMemory) {
  const volatile std::byte* const device = allocate(1);
  const auto read = [device] {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    return *device;
  };
  EXPECT_DEATH(read(), "");
}

TEST_F(DoubleDriverDeathTest, UseAfterAReleaseIsAFault) {
  const auto use_late = [&] {
    const Bytes device(driver->allocate(8, Queue::work), 8);
    finish(Queue::work);
    driver->zero(device, Queue::traffic);
    driver->release(device.data(), Queue::work);
    std::_Exit(fails_with("illegal memory access", [&] { finish(Queue::traffic); }) ? 0 : 1);
  };
  EXPECT_EXIT(use_late(), testing::ExitedWithCode(0), "memory that is freed");
}

}  // namespace
}  // namespace poseidon::test

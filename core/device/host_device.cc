#include <fmt/core.h>
#include <oneapi/dnnl/dnnl.h>
#include <xxhash.h>

#include <algorithm>

#include "core/device/device.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

class HostDevice final : public Device {
 public:
  [[nodiscard]] bool is_gpu() const override { return false; }

  /// The instructions that came after AVX-512 leave float32 products as they were.
  std::string kind() override {
    const dnnl_version_t& version = *dnnl_version();
    const dnnl_cpu_isa_t isa = dnnl_get_effective_cpu_isa();
    const bool has_avx512 = (isa & dnnl_cpu_isa_avx512_core) == dnnl_cpu_isa_avx512_core;
    const bool has_avx2 = (isa & dnnl_cpu_isa_avx2) == dnnl_cpu_isa_avx2;
    return fmt::format("{} and oneDNN {}.{}",
                       has_avx512 ? "AVX-512"
                       : has_avx2 ? "AVX2"
                                  : fmt::format("instruction set {}", static_cast<int>(isa)),
                       version.major, version.minor);
  }

  NcclGroup* nccl_group() override { return nullptr; }
  Memory& memory() override { return host_memory(); }
  Memory& pinned_memory() override { return host_memory(); }
  Arithmetic& arithmetic() override { return host_arithmetic(/*is_for_tasks=*/false); }
  Arithmetic& task_arithmetic() override { return host_arithmetic(/*is_for_tasks=*/true); }
  void check_holds(const ConstTensor& /*tensor*/, std::string_view /*what*/) override {}

  void follow(Stream /*caller*/) override {}
  void lead(Stream /*caller*/) override {}

  void copy(ConstBytes from, Bytes to) override { std::ranges::copy(from, to.begin()); }
  void copy_each(std::span<const Copy> copies) override {
    for (const auto& [from, to] : copies) copy(from, to);
  }
  void zero(Bytes bytes) override { zero_out(bytes); }

  void convert(const ConstTensor& from, const Tensor& to, double scale) override {
    if (from.dtype == DType::int64) return copy(bytes_of(from), bytes_of(to));
    if (from.dtype == DType::int32) {
      std::copy_n(static_cast<const std::int32_t*>(from.data), from.count(), static_cast<std::int64_t*>(to.data));
      return;
    }
    arithmetic().convert(from, to, scale);
  }

  void compare(ConstBytes a, ConstBytes b, std::uint64_t* differs) override { *differs = text_of(a) != text_of(b); }

  void checksum(std::span<const ConstBytes> runs, std::uint64_t* checksums) override {
    for (const ConstBytes run : runs) *checksums++ = XXH3_64bits(run.data(), run.size());
  }

  void rebuild(FactorKind kind, std::span<const ScaledFactors> pairs, const Tensor& gradient, bool add,
               bool /*allow_tf32*/) override {
    poseidon::rebuild(kind, pairs, gradient, add);
  }

  Task caught_up() override { co_return; }

  Task rebuild_aside(Executor& executor, FactorKind kind, std::vector<ScaledFactors> pairs, Tensor gradient,
                     bool /*allow_tf32*/) override {
    return executor.run_aside([kind, pairs = std::move(pairs), gradient = std::move(gradient)] {
      poseidon::rebuild(kind, pairs, gradient, /*add=*/false);
    });
  }

  Task copy_each_aside(std::vector<Copy> copies) override {
    copy_each(copies);
    co_return;
  }

  Task reserve(Buffer& buffer, std::size_t size_bytes) override {
    buffer.resize(size_bytes);
    co_return;
  }

  Task on_host(Bytes bytes, Access /*access*/, std::function<Task(Bytes)> use) override {
    Task task = use(bytes);
    co_await task;
  }
};

}  // namespace

Device& host_device() {
  static auto* const device = new HostDevice;  // A session may be closed by an exit handler, after static destructors.
  return *device;
}

}  // namespace poseidon

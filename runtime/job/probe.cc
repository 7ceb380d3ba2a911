#include "runtime/job/probe.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>

#include "core/base/buffer.h"
#include "core/math/combine.h"
#include "core/math/factors.h"
#include "runtime/job/link_probe.h"

namespace poseidon {
namespace {

constexpr std::size_t probe_bytes = 4 * mebibyte;

class Probe {
 public:
  /// Zeros would time the kernel that skips them.
  explicit Probe(Job& job) : job_(job) {
    constexpr std::size_t count = probe_bytes / sizeof(float);
    for (Buffer* each : {&first_, &second_}) std::fill_n(each->resize_for<float>(count), count, 1.0F);
  }

  double gemm_flops_per_s() {
    constexpr std::int64_t side = 1024;
    constexpr std::int64_t row_count = 128;
    static_assert(side * side * sizeof(float) <= probe_bytes);
    const ConstTensor factor(first_.bytes().data(), DType::float32, {row_count, side});
    const std::array pairs{ScaledFactors{{factor, factor}}};
    const Tensor gradient(second_.bytes().data(), DType::float32, {side, side});
    return 2.0 * row_count * side * side / best_s(3, [&] { rebuild(FactorKind::linear, pairs, gradient, false); });
  }

  double add_bytes_per_s() {
    const std::array terms{Term{first_.bytes().data()}, Term{second_.bytes().data()}};
    const Bytes sum = second_.bytes().first(probe_bytes);
    return probe_bytes / best_s(2, [&] { combine(Operation::sum, DType::float32, terms, 1, sum); });
  }

 private:
  double best_s(int tries, const std::function<void()>& action) { return slowest_best_s(job_, tries, action); }

  Job& job_;
  Buffer first_;
  Buffer second_;
};

/// Of products with more rows than a GEMM takes at once, of edges that fill no vector, and with none, half or most of
/// dy zero, which is when another kernel takes over.
std::uint64_t checksum_of_products() {
  constexpr std::int64_t rows = 397;
  constexpr std::int64_t height = 131;
  constexpr std::int64_t width = 203;
  std::vector<float> x(rows * width);
  std::vector<float> dy(rows * height);
  std::vector<float> gradient(height * width);
  std::uint32_t state = 1;
  const auto draw = [&] { return static_cast<float>((state = state * 1664525 + 1013904223) >> 8) * 0x1p-24F; };
  std::ranges::generate(x, draw);
  for (const float density : {1.0F, 0.5F, 0.1F}) {
    std::ranges::generate(dy, [&] { return draw() < density ? draw() - 0.5F : 0; });
    for (const std::int64_t used : {rows, std::int64_t{5}}) {
      const std::array pairs{ScaledFactors{{{x.data(), {used, width}}, {dy.data(), {used, height}}}}};
      rebuild(FactorKind::linear, pairs, {gradient.data(), {height, width}}, /*add=*/true);
    }
  }
  return crc32_of(std::as_bytes(std::span(gradient)));
}

}  // namespace

std::string find_unlike_rounding(Job& job, const std::string& kind, std::uint64_t sum) {
  const auto all = job.collectives().allgather_values(probe_call, std::pair(kind, sum));
  const auto other = std::ranges::find_if(all, [&](const auto& each) { return each != all.front(); });
  if (other == all.end()) return {};
  const std::string& chiefs = all.front().first;
  const std::string& worker = job.worker_name(static_cast<int>(other - all.begin()));
  if (chiefs == other->first)
    return fmt::format("{} and {} got different bits from one product", job.worker_name(0), worker);
  return fmt::format("{} has {}, and {} has {}", job.worker_name(0), chiefs, worker, other->first);
}

double slowest_best_s(Job& job, int tries, const std::function<void()>& action) {
  job.collectives().allgather_bytes(probe_call);
  double mine_s = std::numeric_limits<double>::max();
  for (int i = 0; i < tries; ++i) {
    const auto start = Clock::now();
    action();
    mine_s = std::min(mine_s, seconds_since(start));
  }
  return std::max(std::ranges::max(job.collectives().allgather_values(probe_call, mine_s)), 1e-9);
}

const Rates& Job::rates() {
  if (rates_) return *rates_;
  const bool is_alone = workers().size() == 1;
  if (is_alone && config().trace.empty()) return rates_.emplace();
  Rates rates;
  if (!is_alone) measure_links(*this, rates);
  Probe probe(*this);
  rates.gemm_flops_per_s = probe.gemm_flops_per_s();
  rates.add_bytes_per_s = probe.add_bytes_per_s();
  if (!is_alone) rates.unlike_rounding = find_unlike_rounding(*this, host_device().kind(), checksum_of_products());
  return rates_.emplace(std::move(rates));
}

}  // namespace poseidon

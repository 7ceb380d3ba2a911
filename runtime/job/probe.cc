#include "runtime/job/probe.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>

#include "core/base/buffer.h"
#include "core/math/combine.h"
#include "core/math/factors.h"

namespace poseidon {
namespace {

// Every start pays for the probe, and most of that for its fresh pages. So only a fast link between hosts gets more.
constexpr std::size_t probe_bytes = 4 * mebibyte;
constexpr std::size_t link_probe_bytes = 16 * mebibyte;

Task shift_along_ring(const Communicator& workers, MessageId id, ConstBytes out, Bytes in) {
  Latch done;
  workers.transport().send({workers.peer(workers.right()), id, out}, done);
  workers.transport().receive({workers.peer(workers.left()), id, out.size(), in.data()}, done);
  co_await done;
}

class Probe {
 public:
  explicit Probe(Job& job) : job_(job) { grow_to(probe_bytes); }

  /// One way. A single trip could be short, for the worker that has started it late.
  double latency_s() {
    const auto there_and_back = [&] {
      for (int trip = 0; trip < 2; ++trip) job_.collectives().allgather_bytes(probe_call);
    };
    return best_s(4, there_and_back) / 2;
  }

  /// Sends more and more round the ring, until it takes long enough to hide the latency and a switch's buffers.
  double link_bytes_per_s(double latency_s) {
    // TCP takes two round trips to let four times as much through, so a shorter transfer may not have filled the link.
    const double long_enough_s = std::max(0.025, 8 * latency_s);
    const bool crosses_link =
        std::ranges::count(job_.workers().hosts(), job_.workers().hosts().front()) < job_.workers().size();
    // Paced for a slow link, the transport would measure its own pace.
    constexpr double fast_bytes_per_s = 10e9 / 8;
    if (crosses_link) set_link_rate(fast_bytes_per_s);
    const std::size_t most_bytes = crosses_link ? link_probe_bytes : probe_bytes;
    for (std::size_t size_bytes = 64 * kibibyte;; size_bytes *= 4) {
      grow_to(size_bytes);
      const auto shift = [&] {
        const MessageId id = job_.collectives().next_id();
        job_.collectives().run(shift_along_ring(job_.workers(), id, first_.bytes().first(size_bytes), second_.bytes()),
                               probe_call);
      };
      double seconds = best_s(1, shift);
      const bool is_last = seconds > long_enough_s || size_bytes == most_bytes;
      // Once more, so that one hiccup does not decide the plan.
      if (is_last && seconds < 8 * long_enough_s) seconds = std::min(seconds, best_s(1, shift));
      if (seconds <= long_enough_s && size_bytes < most_bytes) continue;
      // The grant and the data have each made one trip.
      const double rate = static_cast<double>(size_bytes) / std::max(seconds - 2 * latency_s, seconds / 2);
      if (crosses_link) set_link_rate(rate);
      return rate;
    }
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
  void grow_to(std::size_t size_bytes) {
    if (size_bytes <= first_.bytes().size()) return;
    for (Buffer* each : {&first_, &second_}) host_device().zero(each->resize(size_bytes));
  }

  double best_s(int tries, const std::function<void()>& action) { return slowest_best_s(job_, tries, action); }

  void set_link_rate(double bytes_per_s) {
    job_.engine().locked([&] {
      Transport& transport = job_.engine().transport();
      transport.set_link_rate(bytes_per_s);
      if (!job_.is_chief()) return;
      for (const int server : job_.servers().peers()) transport.send_link_rate(server);
    });
  }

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
  Probe probe(*this);
  if (is_alone) {
    return rates_.emplace(
        Rates{.gemm_flops_per_s = probe.gemm_flops_per_s(), .add_bytes_per_s = probe.add_bytes_per_s()});
  }
  const double latency_s = probe.latency_s();
  return rates_.emplace(Rates{latency_s, probe.link_bytes_per_s(latency_s), probe.gemm_flops_per_s(),
                              probe.add_bytes_per_s(),
                              find_unlike_rounding(*this, host_device().kind(), checksum_of_products())});
}

}  // namespace poseidon

#include "runtime/job/link_probe.h"

#include <algorithm>
#include <numeric>

#include "core/keeper/status_page.h"
#include "runtime/job/probe.h"
#include "runtime/plan/sites.h"

namespace poseidon {
namespace {

// Every start pays for the probe, and most of that for its fresh pages. So only a fast link between hosts gets more.
constexpr std::size_t memory_probe_bytes = 4 * mebibyte;
constexpr std::size_t link_probe_bytes = 16 * mebibyte;
/// Paced for a slow link, the transport would measure its own pace.
constexpr double fast_bytes_per_s = 10e9 / 8;

/// As the receiver sees a transfer.
struct Timing {
  double whole_s = 0;
  double second_half_s = 0;
};

/// Each member sends to the one that is `distance` places further on in the ring.
Task shift(const Communicator& members, int distance, MessageId id, ConstBytes bytes, Timing& timing) {
  const auto peer_at = [&](int places) {
    return members.peer(members.in_ring((members.ring_position() + members.size() + places) % members.size()));
  };
  const auto start = Clock::now();
  auto half_time = start;
  const auto note_time = [&](std::size_t offset, ConstBytes fragment) {
    if (2 * (offset + fragment.size()) <= bytes.size()) half_time = Clock::now();
    timing = {seconds_since(start), seconds_since(half_time)};
  };
  Latch done;
  members.transport().send({peer_at(distance), id, bytes}, done);
  members.transport().receive({peer_at(-distance), id, bytes.size(), nullptr, note_time}, done);
  co_await done;
}

std::vector<int> first_hosts(const Sites& sites) {
  std::vector<int> hosts;
  for (const std::vector<int>& site : group_by(sites.numbers)) hosts.push_back(site.front());
  return hosts;
}

class LinkProbe {
 public:
  explicit LinkProbe(Job& job) : job_(job), hosts_(group_by(job.workers().hosts())) {}

  void measure(Rates& rates) {
    if (hosts_.size() > 1) set_link_rate(fast_bytes_per_s);
    measure_among(job_.workers(), rates);
    // The transfer is to take a tenth of a second on the slowest link, which is more than a shaper's burst.
    const auto size_bytes =
        std::clamp(static_cast<std::size_t>(0.1 * rates.link_bytes_per_s), 128 * kibibyte, link_probe_bytes);
    if (const Sites sites = survey(size_bytes); sites.are_several()) {
      adopt(sites, static_cast<double>(size_bytes) / sites.within_s, rates);
      measure_among(leaders_of(first_hosts(sites)), rates);
    }
    if (hosts_.size() > 1) set_link_rate(rates.link_bytes_per_s);
  }

 private:
  /// All workers take part in the roll calls, also those that are no members.
  void measure_among(const Communicator& members, Rates& rates) {
    rates.latency_s = latency_s(members);
    rates.link_bytes_per_s = link_bytes_per_s(members, rates.latency_s);
  }

  /// A single trip could be short, for the worker that has started it late.
  double latency_s(const Communicator& members) {
    const auto there_and_back = [&] {
      for (int trip = 0; trip < 2; ++trip) {
        const MessageId id = job_.collectives().next_id();
        std::vector<ByteString> answers;
        if (members.me() >= 0) job_.collectives().run(members.allgather(id, {}, answers), probe_call);
      }
    };
    return slowest_best_s(job_, 4, there_and_back) / 2 / roll_call_trips(members.size());
  }

  /// Sends more and more round the ring, until it takes long enough to hide the latency and a switch's buffers.
  double link_bytes_per_s(const Communicator& members, double latency_s) {
    // TCP takes two round trips to let four times as much through, so a shorter transfer may not have filled the link.
    const double long_enough_s = std::max(0.025, 8 * latency_s);
    const bool is_long_link = long_enough_s > 0.025;
    const std::size_t most_bytes = hosts_.size() > 1 ? link_probe_bytes : memory_probe_bytes;
    const auto slowest_s = [&](std::size_t size_bytes) {
      double longest_s = 1e-9;
      for (const auto& [whole_s, second_half_s] : time_shift(members, 1, size_bytes)) {
        // The grant and the data have each made one trip. On a long link, TCP is still speeding up in the first half.
        const double own_s = std::max(whole_s - 2 * latency_s, whole_s / 2);
        longest_s = std::max(longest_s, is_long_link ? std::clamp(2 * second_half_s, own_s / 2, own_s) : own_s);
      }
      return longest_s;
    };
    for (std::size_t size_bytes = 64 * kibibyte;; size_bytes *= 4) {
      double seconds = slowest_s(size_bytes);
      const bool is_last = seconds > long_enough_s || size_bytes == most_bytes;
      // Once more, so that one hiccup does not decide the plan.
      if (is_last && seconds < 8 * long_enough_s) seconds = std::min(seconds, slowest_s(size_bytes));
      if (seconds > long_enough_s || size_bytes == most_bytes) return static_cast<double>(size_bytes) / seconds;
    }
  }

  /// By worker.
  std::vector<Timing> time_shift(const Communicator& members, int distance, std::size_t size_bytes) {
    if (members.me() >= 0 && size_bytes > zeros_.bytes().size()) zero_out(zeros_.resize(size_bytes));
    Collectives& collectives = job_.collectives();
    collectives.allgather_bytes(probe_call);
    const MessageId id = collectives.next_id();
    Timing timing;
    if (members.me() >= 0) {
      collectives.run(shift(members, distance, id, zeros_.bytes().first(size_bytes), timing), probe_call);
    }
    return collectives.allgather_values(probe_call, timing);
  }

  /// Noise only makes a transfer slower, so sites must still show after some more tries.
  Sites survey(std::size_t size_bytes) {
    constexpr int tries = 3;
    const int count = static_cast<int>(hosts_.size());
    if (count < 3) return {};
    std::vector<int> all(count);
    std::iota(all.begin(), all.end(), 0);
    std::vector<PairTime> times;
    for (int done = 1;; ++done) {
      time_pairs(all, size_bytes, times);
      Sites sites = find_sites(count, times, job_.plans().had_sites());
      if (!sites.are_several() || done == tries) return sites;
      if (count / 2 <= longest_shift) continue;
      // Parts of one site that lie far apart in the list have not met yet.
      time_pairs(first_hosts(sites), size_bytes, times);
    }
  }

  /// Each host with the next few, so that the time does not grow with the job.
  void time_pairs(const std::vector<int>& hosts, std::size_t size_bytes, std::vector<PairTime>& times) {
    const Communicator leaders = leaders_of(hosts);
    const int count = leaders.size();
    for (int distance = 1; distance <= std::min(count / 2, longest_shift); ++distance) {
      const std::vector<Timing> timings = time_shift(leaders, distance, size_bytes);
      for (int position = 0; position < count; ++position) {
        const int to = hosts[leaders.in_ring((position + distance) % count)];
        times.push_back({hosts[leaders.in_ring(position)], to, timings[hosts_[to].front()].whole_s});
      }
    }
  }

  [[nodiscard]] Communicator leaders_of(const std::vector<int>& hosts) const {
    std::vector<int> workers;
    workers.reserve(hosts.size());
    for (const int host : hosts) workers.push_back(hosts_[host].front());
    return job_.workers().subset(workers);
  }

  void adopt(const Sites& sites, double near_bytes_per_s, Rates& rates) {
    const Communicator& workers = job_.workers();
    std::vector<int> numbers(workers.size());
    std::vector<std::string> names;
    for (const std::vector<int>& on_host : hosts_) {
      for (const int worker : on_host) numbers[worker] = sites.numbers[names.size()];
      names.push_back(job_.host_name(on_host.front()));
    }
    rates.about_sites = describe_sites(sites, names);
    for (const int host : hosts_with_slow_links(sites)) {
      if (std::ranges::count(hosts_[host], workers.me()) > 0) own_status_page().has_slow_link = true;
    }
    job_.engine().locked([&] {
      job_.set_sites(std::move(numbers));
      for (const int worker : workers.own_site()) {
        if (workers.hosts()[worker] == workers.hosts()[workers.me()]) continue;
        workers.transport().set_near(workers.peer(worker), near_bytes_per_s);
      }
    });
  }

  void set_link_rate(double bytes_per_s) {
    job_.engine().locked([&] {
      Transport& transport = job_.engine().transport();
      transport.set_link_rate(bytes_per_s);
      if (!job_.is_chief()) return;
      for (const int server : job_.servers().peers()) transport.send_link_rate(server);
    });
  }

  static constexpr int longest_shift = 8;

  Job& job_;
  std::vector<std::vector<int>> hosts_;  ///< Each one's workers.
  Buffer zeros_;
};

}  // namespace

void measure_links(Job& job, Rates& rates) { LinkProbe(job).measure(rates); }

}  // namespace poseidon

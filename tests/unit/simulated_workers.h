// Workers that average their values on a simulated network, each round with its roll call.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <numeric>

#include "core/device/device.h"
#include "core/math/tensor_view.h"
#include "runtime/plan/schemes.h"
#include "tests/unit/simulated_network.h"
#include "tests/values.h"

namespace poseidon::test {

inline std::vector<int> one_each(int size) {
  std::vector<int> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

inline bool has_same_bits(const Values& a, const Values& b) {
  return text_of(bytes_of(a.view())) == text_of(bytes_of(b.view()));
}

/// With the first worker's at 0 if `is_uneven`.
inline std::vector<double> weights_of(int size, bool is_uneven) {
  std::vector<double> weights(size, 1);
  if (is_uneven) std::iota(weights.begin(), weights.end(), 0);
  return weights;
}

/// Those of a worker without weight are NaN.
inline std::vector<Values> draw_values(const std::vector<double>& weights, DType dtype, std::int64_t count,
                                       DType precision, std::mt19937_64& generator) {
  std::vector<Values> all;
  for (const double weight : weights) {
    const std::vector<double> period = Values::random(precision, {1009}, generator).doubles();
    all.push_back(weight == 0 ? Values::filled(dtype, {count}, NAN) : Values::repeated(dtype, {count}, period));
  }
  return all;
}

class SimulatedWorkers {
 public:
  /// Without `sites` there is one. A lossy code needs the `count` of the values.
  SimulatedWorkers(const std::vector<int>& hosts, const std::vector<int>& sites, unsigned seed, Code code = {},
                   std::size_t count = 0)
      : network(static_cast<int>(hosts.size()), seed), errors(hosts.size(), std::vector<float>(count)), code_(code) {
    const std::vector<int> ranks = one_each(static_cast<int>(hosts.size()));
    for (const int rank : ranks) {
      Communicator& own = communicators.emplace_back(network[rank], ranks, hosts);
      if (!sites.empty()) own.set_sites(sites);
    }
  }

  /// One worker's part in the channel's round. The divisor is one more than the weights' sum. With a negative weight,
  /// the worker calls the round off.
  void start(int rank, Channel channel, const Gradient& gradient, double weight,
             std::string_view scheme = "allreduce") {
    const Communicator& workers = communicators[rank];
    Part& part = parts_.emplace_back();
    part.scheme = find_scheme(scheme)->make({.workers = workers,
                                             .servers = workers,
                                             .config = config_,
                                             .device = host_device(),
                                             .factors = FactorKind::linear,
                                             .dense = &plain_allreduce(),
                                             .code = code_,
                                             .error = errors[rank]});
    part.scheme->stage(gradient);
    part.round.id = {first_model_channel + channel, 0, 1};
    const auto read = [&round = part.round](const std::vector<ByteString>& answers) {
      for (const ByteString& answer : answers) {
        ByteReader reader(answer);
        round.divisor += round.weights.emplace_back(reader.read<double>());
        round.metadata.push_back(reader.read_bytes());
      }
      return std::ranges::min(round.weights) >= 0;
    };
    ByteString answer;
    write(answer, weight);
    write_bytes(answer, part.scheme->metadata());
    network[rank].executor().spawn(
        run_round(workers, *part.scheme, part.round, {weight > 0, answer, read}, part.answers));
  }

  void start_all(std::vector<Values>& values, const std::vector<double>& weights) {
    for (int rank = 0; rank < std::ssize(values); ++rank)
      start(rank, next_channel_, {values[rank].view()}, weights[rank]);
    ++next_channel_;
  }

  /// Once the tasks have ended.
  void finish() {
    for (Part& part : parts_) part.scheme->finish(part.round);
    parts_.clear();
  }

  /// Returns the mean, which must have the same bits on all.
  Values average(std::vector<Values> values, const std::vector<double>& weights) {
    start_all(values, weights);
    EXPECT_TRUE(network.run_tasks());
    finish();
    for (const Values& each : values) EXPECT_TRUE(has_same_bits(each, values.front()));
    return values.front();
  }

  /// Of the fragments for which `counts(from, to)` holds.
  [[nodiscard]] double bytes_on_wire(const std::function<bool(int, int)>& counts = {}) const {
    double bytes = 0;
    for (const auto& [from, to, tag, size_bytes] : network.fragments) {
      if (!counts || counts(from, to)) bytes += static_cast<double>(size_bytes);
    }
    return bytes;
  }

  SimulatedNetwork network;
  std::deque<Communicator> communicators;
  std::vector<std::vector<float>> errors;

 private:
  struct Part {
    std::unique_ptr<Scheme> scheme;
    Round round;
    std::vector<ByteString> answers;
  };

  Code code_;
  Config config_;
  std::deque<Part> parts_;
  Channel next_channel_ = 0;
};

}  // namespace poseidon::test

// Many ranks in one process, on a wire whose delays come from a seed, and which records what crosses it.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <random>
#include <vector>

#include "core/transport/transport.h"

namespace poseidon::test {

class SimulatedNetwork {
 public:
  struct Sent {
    int from;
    int to;
    int tag;
    std::size_t size_bytes;
  };

  SimulatedNetwork(int size, unsigned seed) : generator_(seed) {
    for (int rank = 0; rank < size; ++rank) ports_.push_back(std::make_unique<Port>(*this, rank, size));
    for (const auto& port : ports_) transports_.push_back(std::make_unique<Transport>(*port));
  }

  Transport& operator[](int rank) { return *transports_[rank]; }

  /// Polls ranks at random until `done` holds. Returns false if that does not happen.
  bool run_until(const std::function<bool()>& done, int most_polls = 1'000'000) {
    for (int poll = 0; poll < most_polls && !done(); ++poll) transports_[generator_() % transports_.size()]->poll();
    return done();
  }
  bool run_tasks() {
    return run_until(
        [&] { return std::ranges::all_of(transports_, [](auto& each) { return each->executor().idle(); }); });
  }

  /// The fragments so far, in the order in which they were sent.
  std::vector<Sent> fragments;
  /// What the wire says of itself. It delays nothing.
  double round_trip_s = 0;

 private:
  class Port final : public Wire {
   public:
    Port(SimulatedNetwork& network, int rank, int size) : network_(network), rank_(rank), incoming_(size) {}

    [[nodiscard]] int rank() const override { return rank_; }
    [[nodiscard]] int size() const override { return static_cast<int>(incoming_.size()); }

    void send(int peer, int tag, ConstBytes bytes, bool confirm, Done done) override {
      if (tag != control_tag) network_.fragments.push_back({rank_, peer, tag, bytes.size()});
      network_.ports_[peer]->incoming_[rank_].push_back({tag, {bytes.begin(), bytes.end()}, confirm ? done : nullptr});
      if (!confirm) finished_.push_back(std::move(done));
    }

    std::optional<Packet> probe() override {
      probed_ = static_cast<int>(network_.generator_() % incoming_.size());
      if (incoming_[probed_].empty()) return std::nullopt;
      return Packet{probed_, incoming_[probed_].front().tag, incoming_[probed_].front().bytes.size()};
    }

    /// As with MPI, some packets are there at once, and overtake others that are not.
    void accept(Bytes into, Done done) override {
      Travelling packet = std::move(incoming_[probed_].front());
      incoming_[probed_].pop_front();
      if (packet.confirm) network_.ports_[probed_]->finished_.push_back(packet.confirm);
      const Done arrive = [into, done, bytes = std::move(packet.bytes)] {
        std::ranges::copy(bytes, into.begin());
        done();
      };
      network_.generator_() % 2 == 0 ? arrive() : finished_.push_back(arrive);
    }

    void complete() override {
      for (const Done& done : std::exchange(finished_, {})) done();
    }
    [[nodiscard]] bool drained() const override { return finished_.empty(); }
    [[nodiscard]] double round_trip_s() const override { return network_.round_trip_s; }
    void close() override {}

   private:
    struct Travelling {
      int tag;
      ByteString bytes;
      Done confirm;
    };

    SimulatedNetwork& network_;
    int rank_;
    std::vector<std::deque<Travelling>> incoming_;
    std::vector<Done> finished_;
    int probed_ = 0;
  };

  std::mt19937 generator_;
  std::vector<std::unique_ptr<Port>> ports_;
  std::vector<std::unique_ptr<Transport>> transports_;
};

}  // namespace poseidon::test

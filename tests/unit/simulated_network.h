// Many ranks in one process, on a wire whose delays come from a seed, and which records what crosses it.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <set>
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
    return run_until([&] { return is_idle(); });
  }
  [[nodiscard]] bool is_idle() const {
    return std::ranges::all_of(transports_, [](auto& each) { return each->executor().idle(); });
  }

  /// Lets every packet that has been sent arrive, and its receiver do all that it can. Nothing makes a second hop.
  void take_trip() {
    ++trips_;
    is_in_step_ = true;
    for (const auto& transport : transports_) {
      if (frozen.contains(transport->rank())) continue;
      while (transport->poll() != Transport::Activity::none) continue;
    }
    is_in_step_ = false;
  }
  /// Returns how many hops in a row the tasks have needed, or `most_trips` if they have not ended by then.
  int count_trips(int most_trips = 1000) {
    int trips = 0;
    for (take_trip(); !is_idle() && trips < most_trips; ++trips) take_trip();
    return trips;
  }

  /// Ranks that `take_trip` leaves out.
  std::set<int> frozen;
  /// The fragments so far, in the order in which they were sent.
  std::vector<Sent> fragments;
  /// What the wire says of itself. It delays nothing.
  double round_trip_s = 0;

 private:
  class Port final : public Wire {
   public:
    Port(SimulatedNetwork& network, int rank, int size) : network_(network), rank_(rank), size_(size) {}

    [[nodiscard]] int rank() const override { return rank_; }
    [[nodiscard]] int size() const override { return size_; }

    void send(int peer, int tag, ConstBytes bytes, bool confirm, Done done) override {
      if (tag != control_tag) network_.fragments.push_back({rank_, peer, tag, bytes.size()});
      ControlPackets::unpack(tag == control_tag ? bytes : ConstBytes(), [&](const MessageId& id, ConstBytes payload) {
        if (id.channel != eager_channel) return;
        network_.fragments.push_back({rank_, peer, tag, payload.size() - sizeof(EagerHeader)});
      });
      network_.ports_[peer]->incoming_[rank_].push_back(
          {tag, {bytes.begin(), bytes.end()}, confirm ? done : nullptr, network_.trips_});
      if (!confirm) finished_.push_back(std::move(done));
    }

    std::optional<Packet> probe() override {
      if (incoming_.empty() || (!network_.is_in_step_ && network_.generator_() % 2 == 0)) return std::nullopt;
      auto next = std::next(incoming_.begin(), static_cast<std::ptrdiff_t>(network_.generator_() % incoming_.size()));
      if (network_.is_in_step_) {
        next = std::ranges::find_if(incoming_, [&](auto& each) { return each.second.front().trip < network_.trips_; });
      }
      if (next == incoming_.end()) return std::nullopt;
      probed_ = next->first;
      return Packet{probed_, next->second.front().tag, next->second.front().bytes.size()};
    }

    /// As with MPI, some packets are there at once, and overtake others that are not.
    void accept(Bytes into, Done done) override {
      Travelling packet = std::move(incoming_[probed_].front());
      incoming_[probed_].pop_front();
      if (incoming_[probed_].empty()) incoming_.erase(probed_);
      if (packet.confirm) network_.ports_[probed_]->finished_.push_back(packet.confirm);
      const Done arrive = [into, done, bytes = std::move(packet.bytes)] {
        std::ranges::copy(bytes, into.begin());
        done();
      };
      network_.is_in_step_ || network_.generator_() % 2 == 0 ? arrive() : finished_.push_back(arrive);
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
      int trip;
    };

    SimulatedNetwork& network_;
    int rank_;
    int size_;
    std::map<int, std::deque<Travelling>> incoming_;  ///< None is empty.
    std::vector<Done> finished_;
    int probed_ = 0;
  };

  std::mt19937 generator_;
  int trips_ = 0;
  bool is_in_step_ = false;
  std::vector<std::unique_ptr<Port>> ports_;
  std::vector<std::unique_ptr<Transport>> transports_;
};

}  // namespace poseidon::test

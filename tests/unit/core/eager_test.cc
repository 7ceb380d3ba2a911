// Messages that leave before their grants, and exchanges that start beside their roll calls.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/unit/simulated_workers.h"

namespace poseidon::test {
namespace {

void make_link_long(SimulatedWorkers& workers) {
  workers.network.round_trip_s = 0.02;
  for (const Communicator& each : workers.communicators) each.transport().set_link_rate(125e6);
}

TEST(Eager, MessagesArriveWholeWheneverTheyAreReleasedAndAskedFor) {
  struct Message {
    MessageId id;
    ByteString sent;
    ByteString received;
    bool is_eager;
    std::size_t released_bytes = 0;
    bool is_asked_for = false;
  };
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 generator(seed);
    SimulatedNetwork network(2, seed);
    std::deque<Message> messages;
    Latch done;
    for (Channel channel = first_model_channel; messages.size() < 8; ++channel) {
      const std::size_t size_bytes = 1 + generator() % (generator() % 2 == 0 ? 70'000 : 400'000);
      ByteString bytes(size_bytes);
      for (std::size_t at = 0; at < size_bytes; at += 61) bytes[at] = static_cast<std::byte>(generator());
      const Message& message =
          messages.emplace_back(Message{{channel}, bytes, ByteString(size_bytes), generator() % 4 > 0});
      const auto priority = static_cast<Priority>(generator() % 3);
      network[0].send({1, message.id, message.sent, priority, 0, /*is_sized=*/false, message.is_eager}, done);
    }
    for (int event = 0; !done.is_done() && event < 10'000; ++event) {
      Message& message = messages[generator() % messages.size()];
      const std::size_t size_bytes = message.sent.size();
      if (message.released_bytes < size_bytes && generator() % 4 > 0) {
        message.released_bytes = std::min(size_bytes, message.released_bytes + 1 + generator() % 150'000);
        network[0].release(1, message.id, message.released_bytes);
      } else if (!std::exchange(message.is_asked_for, true)) {
        network[1].receive({0, message.id, size_bytes, message.received.data(), {}, false, message.is_eager}, done);
      }
      done.add();
      network.run_until([] { return false; }, static_cast<int>(generator() % 6));
      done.count_down();
    }
    for (Message& message : messages) {
      if (message.is_asked_for) continue;
      network[1].receive({0, message.id, message.sent.size(), message.received.data(), {}, false, true}, done);
    }
    ASSERT_TRUE(network.run_until([&] { return done.is_done(); }));
    for (const Message& message : messages) EXPECT_TRUE(message.received == message.sent);
  }
}

TEST(Eager, AReceiverThatIsNotReadyHoldsOneAllowanceAndTheGrantGivesItBack) {
  SimulatedWorkers workers(one_each(2), {}, 1);
  SimulatedNetwork& network = workers.network;
  ByteString bytes(mebibyte);
  Latch done;
  for (std::uint64_t round = 0; round < 3; ++round) {
    network.fragments.clear();
    network[0].send(eager(Outgoing{1, {first_model_channel, round}, bytes}), done);
    network.run_until([] { return false; }, 200);
    EXPECT_EQ(workers.bytes_on_wire(), 2 * network_fragment_bytes);
    network[1].receive(eager(Incoming{0, {first_model_channel, round}, bytes.size()}), done);
    ASSERT_TRUE(network.run_until([&] { return done.is_done(); }));
  }
}

TEST(Eager, SizesThatDifferAreAnErrorWithoutAGrantToo) {
  SimulatedNetwork network(2, 1);
  const ByteString bytes(200);
  Latch done;
  network[0].send(eager(Outgoing{1, {first_model_channel}, bytes}), done);
  network[1].receive(eager(Incoming{0, {first_model_channel}, 100}), done);
  EXPECT_THROW(network.run_until([] { return false; }, 1000), Error);
}

TEST(LongLink, AnExchangeTakesNoTripsButThoseOfItsValues) {
  struct Case {
    int workers;
    DType dtype;
    std::int64_t count;
    Packing packing;
    int trips;
  };
  for (const auto& [size, dtype, count, packing, trips] :
       {Case{2, DType::float32, 20'000, Packing::none, 1}, Case{2, DType::float32, 200'000, Packing::none, 2},
        Case{2, DType::float32, 200'000, Packing::narrow, 1}, Case{4, DType::float32, 200'000, Packing::none, 6},
        Case{4, DType::float32, 200'000, Packing::narrow, 2}, Case{4, DType::float16, 200'000, Packing::none, 2}}) {
    SimulatedWorkers workers(one_each(size), {}, 1, {.packing = packing});
    make_link_long(workers);
    std::vector<Values> values(size, Values::filled(dtype, {count}, 1.1));
    workers.start_all(values, weights_of(size, false));
    EXPECT_EQ(workers.network.count_trips(), trips) << size << " workers, " << count << " values";
  }
}

TEST(LongLink, FactorsTakeOneTrip) {
  SimulatedWorkers workers(one_each(3), {}, 1);
  make_link_long(workers);
  Values factor = Values::filled(DType::float32, {400, 64}, 1);
  std::vector<Values> means(3, Values::filled(DType::float32, {64, 64}, 0));
  for (int rank = 0; rank < 3; ++rank) {
    workers.start(rank, 0, {means[rank].view(), false, {{factor.view(), factor.view()}}}, 1, "sfb");
  }
  EXPECT_EQ(workers.network.count_trips(), 1);
  workers.finish();
  for (const Values& mean : means) EXPECT_THAT(mean.doubles(), testing::Each(300));
}

TEST(RollCall, ARoundThatIsCalledOffChangesNoValueAndTheNextOneIsRight) {
  for (unsigned seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE(seed);
    const int size = std::array{2, 3, 4, 11}[seed % 4];
    const DType dtype = seed / 4 % 2 == 0 ? DType::float32 : DType::bfloat16;
    const std::int64_t count = seed < 8 ? 10'000 : 100'000;
    SimulatedWorkers workers(one_each(size), size == 4 ? std::vector{0, 1, 1, 0} : std::vector<int>(), seed);
    std::vector<double> weights = weights_of(size, false);
    const Values values = Values::filled(dtype, {count}, size + 1);
    weights[seed % size] = -1;
    EXPECT_TRUE(has_same_bits(workers.average(std::vector(size, values), weights), values));
    const Values mean = workers.average(std::vector(size, values), weights_of(size, false));
    EXPECT_TRUE(has_same_bits(mean, Values::filled(dtype, {count}, size)));
    for (int rank = 0; rank < size; ++rank)
      EXPECT_THAT(workers.network[rank].busy_peers(first_model_channel), testing::IsEmpty());
  }
}

}  // namespace
}  // namespace poseidon::test

#include "runtime/trace/clock_offsets.h"

namespace poseidon {
namespace {

constexpr std::uint64_t clock_trips = 16;

Task ask_the_time(Transport& transport, int rank, Clock::duration& offset) {
  auto shortest = Clock::duration::max();
  for (std::uint64_t trip = 0; trip < clock_trips; ++trip) {
    ByteString answer;
    Latch done;
    const auto asked = Clock::now();
    transport.send_control(rank, {clock_channel, trip}, {});
    transport.receive_control(rank, {clock_channel, trip}, answer, done);
    co_await done;
    const auto took = Clock::now() - asked;
    if (took < shortest) offset = ByteReader(answer).read<Clock::time_point>() - (asked + took / 2);
    shortest = std::min(shortest, took);
  }
}

Task tell_the_time(Transport& transport, int chief) {
  for (std::uint64_t trip = 0; trip < clock_trips; ++trip) {
    ByteString question;
    Latch done;
    transport.receive_control(chief, {clock_channel, trip}, question, done);
    co_await done;
    transport.send_control(chief, {clock_channel, trip}, bytes_of_value(Clock::now()));
  }
}

}  // namespace

Task compare_clocks(Transport& transport, int chief, std::vector<Clock::duration>& offsets) {
  Latch done;
  if (transport.rank() == chief) {
    offsets.resize(transport.size());
    for (int rank = 0; rank < transport.size(); ++rank) {
      if (rank != chief) transport.executor().spawn(ask_the_time(transport, rank, offsets[rank]), done);
    }
  } else {
    transport.executor().spawn(tell_the_time(transport, chief), done);
  }
  co_await done;
}

}  // namespace poseidon

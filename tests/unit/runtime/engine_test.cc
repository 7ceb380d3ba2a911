// Engines in one process, each with its progress thread: who runs the tasks, and how a wait that cannot end is ended.
#include "runtime/progress/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <future>

namespace poseidon {
namespace {

using testing::HasSubstr;

/// Unlike the simulated network, these wires may be polled by several threads at once.
class MailboxWire final : public Wire {
 public:
  struct Letter {
    Packet packet;
    ByteString bytes;
  };
  struct Mailbox {
    std::mutex mutex;
    std::deque<Letter> letters;
  };

  MailboxWire(std::span<Mailbox> mailboxes, int rank) : mailboxes_(mailboxes), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(mailboxes_.size()); }

  void send(int peer, int tag, ConstBytes bytes, bool /*confirm*/, Done done) override {
    const std::lock_guard lock(mailboxes_[peer].mutex);
    mailboxes_[peer].letters.push_back({{rank_, tag, bytes.size()}, {bytes.begin(), bytes.end()}});
    finished_.push_back(std::move(done));
  }

  std::optional<Packet> probe() override {
    Mailbox& mine = mailboxes_[rank_];
    const std::lock_guard lock(mine.mutex);
    if (mine.letters.empty()) return std::nullopt;
    probed_ = std::move(mine.letters.front());
    mine.letters.pop_front();
    return probed_.packet;
  }

  void accept(Bytes into, Done done) override {
    std::ranges::copy(probed_.bytes, into.begin());
    done();
  }

  void complete() override {
    for (const Done& done : std::exchange(finished_, {})) done();
  }
  [[nodiscard]] bool drained() const override { return finished_.empty(); }
  void close() override {}

 private:
  std::span<Mailbox> mailboxes_;
  int rank_;
  Letter probed_;
  std::vector<Done> finished_;
};

/// Trades the step's number with the other rank, and then calls `then` on whichever thread is polling.
Task trade(Transport& transport, Channel channel, std::uint64_t step, std::function<void()> then) {
  const int peer = 1 - transport.rank();
  const MessageId id{first_model_channel + channel, step};
  ByteString theirs;
  Latch answered;
  transport.send_control(peer, id, bytes_of_value(step));
  transport.receive_control(peer, id, theirs, answered);
  co_await answered;
  EXPECT_EQ(ByteReader(theirs).read<std::uint64_t>(), step);
  then();
}

class TwoEngines : public testing::Test {
 public:
  TwoEngines() {
    for (Engine* engine : {&chief, &other}) engine->set_ranks({"the chief", "the other"}, {0, 1});
  }

  static Awaited awaited(Channel channel) {
    return {first_model_channel + channel, [] { return "'w'"; }};
  }

  static void run_trade(Engine& engine, Channel channel, std::uint64_t step = 0) {
    engine.run(trade(engine.transport(), channel, step, [] {}), awaited(channel));
  }

  static std::string failure_of(const std::function<void()>& call) {
    try {
      call();
    } catch (const JobFailed& error) {
      return error.what();
    }
    return "no failure";
  }

  std::array<MailboxWire::Mailbox, 2> mailboxes;
  Engine chief{std::make_unique<MailboxWire>(mailboxes, 0)};
  Engine other{std::make_unique<MailboxWire>(mailboxes, 1)};
};

TEST_F(TwoEngines, TheProgressThreadsFinishTasksWhileTheCallersCompute) {
  std::promise<std::thread::id> finisher;
  chief.start(trade(chief.transport(), 0, 0, [&] { finisher.set_value(std::this_thread::get_id()); }));
  other.start(trade(other.transport(), 0, 0, [] {}));
  EXPECT_NE(finisher.get_future().get(), std::this_thread::get_id());
  chief.locked([] {});  // The task has let go of the promise.
}

TEST_F(TwoEngines, CallersAndTheProgressThreadTakeTurnsAtTheTasks) {
  constexpr std::uint64_t steps = 100;
  // Only the engine's lock guards a rank's count, which is for ThreadSanitizer to check.
  std::array<std::uint64_t, 2> counts{};
  const auto train = [&](Engine& engine, Channel channel) {
    std::uint64_t& count = counts.at(engine.transport().rank());
    for (std::uint64_t step = 0; step < steps; ++step) {
      bool is_done = false;
      engine.start(trade(engine.transport(), channel, step, [&] {
        ++count;
        is_done = true;
      }));
      std::this_thread::sleep_for(std::chrono::microseconds(step % 4 * 200));
      engine.notify();
      engine.locked([&] { ++count; });
      engine.wait([&] { return is_done; }, awaited(channel));
    }
  };
  {
    std::vector<std::jthread> callers;
    for (const Channel channel : {0, 1}) {
      for (Engine* engine : {&chief, &other}) callers.emplace_back(train, std::ref(*engine), channel);
    }
  }
  EXPECT_THAT(counts, testing::Each(2 * 2 * steps));
  const std::jthread closing([&] { other.close(/*patient=*/false, [] {}); });
  chief.close(/*patient=*/false, [] {});
}

TEST_F(TwoEngines, AStalledRankIsNamedOnBoth) {
  chief.set_timeouts(600, 0.2);
  const std::string cause = "the other has kept the chief waiting for 0.2 s, for 'w' ('stall_timeout')";
  EXPECT_EQ(failure_of([&] { run_trade(chief, 0); }), cause);
  EXPECT_EQ(failure_of([&] { run_trade(other, 1); }), cause);
}

TEST_F(TwoEngines, OtherTrafficDoesNotHideAStall) {
  const auto chatter = [](Engine& engine) {
    return failure_of([&] {
      for (std::uint64_t step = 0;; ++step) run_trade(engine, 1, step);
    });
  };
  chief.set_timeouts(600, 0.5);
  const std::jthread others_chatter(chatter, std::ref(other));
  const std::jthread chiefs_chatter(chatter, std::ref(chief));
  EXPECT_THAT(failure_of([&] { run_trade(chief, 0); }), HasSubstr("the other has kept the chief waiting for 0.5 s"));
}

TEST_F(TwoEngines, ARankThatHasFinishedIsNotWaitedFor) {
  auto closing = std::async(std::launch::async, failure_of, [&] { other.close(/*patient=*/true, [] {}); });
  const std::string cause = failure_of([&] { run_trade(chief, 0); });
  EXPECT_THAT(cause, HasSubstr("the other has finished, but the chief still needs it for 'w'"));
  EXPECT_EQ(failure_of([&] { chief.close(/*patient=*/false, [] {}); }), cause);
  EXPECT_EQ(closing.get(), cause);
}

TEST_F(TwoEngines, ATaskThatThrowsOnTheProgressThreadFailsBoth) {
  other.start(trade(other.transport(), 0, 0, [] { throw Error("the disk is on fire"); }));
  chief.start(trade(chief.transport(), 0, 0, [] {}));
  EXPECT_EQ(failure_of([&] { run_trade(chief, 1); }), "the other: the disk is on fire");
  EXPECT_EQ(failure_of([&] { run_trade(other, 2); }), "the other: the disk is on fire");
}

TEST_F(TwoEngines, AnInterruptEndsAWait) {
  chief.set_interrupt_check([] { return true; });
  EXPECT_EQ(failure_of([&] { run_trade(chief, 0); }), "the chief was interrupted");
}

}  // namespace
}  // namespace poseidon

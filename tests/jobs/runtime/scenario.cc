// `scenario NAME`: the ranks of a job that a test watches from outside.
#include <fmt/core.h>
#include <poseidon/poseidon.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <filesystem>
#include <map>
#include <numeric>
#include <random>
#include <span>
#include <thread>

namespace {

using namespace poseidon;
using namespace std::chrono_literals;
using std::this_thread::sleep_for;

/// A model of a large and a small parameter, whose gradients depend on the weights.
class Trainer {
 public:
  explicit Trainer(Session& session)
      : session_(session),
        model_(session.add_model({{"fc.weight", {weights_.data(), {side, side}}, FactorKind::linear, 1},
                                  {"fc.bias", {bias_.data(), {side}}}})) {}

  void push_weight() {
    for (std::int64_t i = 0; i < side; ++i) {
      x_[i] = std::sin(weights_[i * side] + static_cast<float>(i * (session_.rank() + 1)));
      dy_[i] = std::cos(bias_[i] + x_[i]);
    }
    model_.push(0, {{gradient_.data(), {side, side}}, false, {{{x_.data(), {1, side}}, {dy_.data(), {1, side}}}}});
  }

  void finish_step() {
    model_.push(1, {{dy_.data(), {side}}});
    model_.wait_all();
    for (std::size_t i = 0; i < weights_.size(); ++i) weights_[i] -= 0.1F * gradient_[i];
    for (std::size_t i = 0; i < bias_.size(); ++i) bias_[i] -= 0.1F * dy_[i];
  }

  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      push_weight();
      finish_step();
    }
  }

  void nudge() { bias_[0] += 1; }
  void mend() { model_.mend_replicas(); }
  [[nodiscard]] std::size_t hash() const {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(weights_.data()), weights_.size() * sizeof(float)});
  }

 private:
  static constexpr std::int64_t side = 600;
  Session& session_;
  std::vector<float> weights_ = std::vector<float>(side * side);
  std::vector<float> gradient_ = weights_;
  std::vector<float> bias_ = std::vector<float>(side);
  std::vector<float> x_ = bias_;
  std::vector<float> dy_ = bias_;
  Model model_;
};

void print_place(Session& session) {
  fmt::print("worker {} of {}, {} servers\n", session.rank(), session.size(), session.server_count());
}

void random_delays(Session& session) {
  Trainer trainer(session);
  std::random_device random;
  for (int step = 0; step < 8; ++step) {
    sleep_for(std::chrono::microseconds(random() % 10'000));
    trainer.push_weight();
    sleep_for(std::chrono::microseconds(random() % 10'000));
    trainer.finish_step();
  }
  fmt::print("hash {}\n", trainer.hash());
}

/// More bytes than an int counts.
void huge_tensor(Session& session) {
  constexpr std::int64_t value_count = (std::int64_t{1} << 29) + 1;
  constexpr std::size_t period = 1009;
  const auto pattern_from = [](int first) {
    std::vector<float> pattern(period);
    std::iota(pattern.begin(), pattern.end(), static_cast<float>(first));
    return pattern;
  };
  // Huge pages, and whole periods at a time, since touching so much memory is most of the work.
  const std::size_t size_bytes = value_count * sizeof(float);
  void* const memory = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  madvise(memory, size_bytes, MADV_HUGEPAGE);
  const std::span values(static_cast<float*>(memory), value_count);
  const auto period_at = [&](std::size_t at) { return values.subspan(at, std::min(period, values.size() - at)); };

  const std::vector<float> mine = pattern_from(2 * session.rank());
  for (std::size_t at = 0; at < values.size(); at += period) {
    std::memcpy(&values[at], mine.data(), period_at(at).size_bytes());
  }
  Model model = session.add_model({{"huge", {nullptr, DType::float32, {value_count}}}});
  model.push(0, {{values.data(), {value_count}}});
  model.wait(0);
  const std::vector<float> mean = pattern_from(session.size() - 1);
  std::size_t right = 0;
  for (std::size_t at = 0; at < values.size(); at += period) {
    if (std::memcmp(&values[at], mean.data(), period_at(at).size_bytes()) == 0) right += period_at(at).size();
  }
  fmt::print("right {}\n", right);
}

/// Both workers sleep, and then one waits for the other. The chief says when each phase starts.
void idle(Session& session) {
  Trainer trainer(session);
  trainer.train(2);
  for (const char* phase : {"asleep", "waiting", "done"}) {
    if (session.is_chief()) fmt::print("{}\n", phase);
    std::fflush(stdout);
    if (*phase == 'a' || (*phase == 'w' && !session.is_chief())) sleep_for(10s);
    if (*phase == 'w') trainer.train(1);
  }
  sleep_for(5s);  // The test reads the ranks' clocks after "done", and may be slow to get a core.
}

void drift(Session& session) {
  Trainer trainer(session);
  if (session.rank() == 1) trainer.nudge();
  trainer.train(3);
  trainer.mend();
  fmt::print("hash {}\n", trainer.hash());
}

/// Trains until the chief sees a file named "stop". Worker 1 is the slowest by far.
void until_stopped(Session& session) {
  Trainer trainer(session);
  for (std::int32_t step = 1, stop = 0; stop == 0; ++step) {
    if (session.rank() == 1) sleep_for(200ms);
    trainer.train(1);
    stop = std::filesystem::exists("stop") ? 1 : 0;
    session.broadcast({&stop, {}});
    fmt::print("step {}\n", step);
    std::fflush(stdout);
  }
}

/// Worker 1 meets its fate after two steps, while worker 0 goes on training, or sleeps.
std::function<void(Session&)> mishap(const std::function<void(Trainer&)>& fate, bool chief_sleeps) {
  return [=](Session& session) {
    Trainer trainer(session);
    trainer.train(2);
    session.barrier();
    fmt::print(stderr, "worker {} has taken two steps\n", session.rank());
    if (session.rank() == 1) return fate(trainer);
    if (chief_sleeps) sleep_for(1h);
    trainer.train(1);
  };
}

void throw_in_step(Trainer& trainer) {
  trainer.push_weight();
  throw std::runtime_error("the disk is on fire");
}

/// By then, nothing of the step is still travelling.
void throw_late_in_step(Trainer& trainer) {
  trainer.push_weight();
  sleep_for(500ms);
  throw std::runtime_error("the disk is on fire");
}

/// The exception takes longer to reach `run` than the job lasts.
void throw_and_unwind_slowly(Session& session) {
  const std::shared_ptr<void> slow(nullptr, [](void* /*nothing*/) { sleep_for(1h); });
  mishap(throw_late_in_step, false)(session);
}

/// The chief cannot print until well after the others have given up the job, at a timeout of 6 s.
void freeze_while_chief_is_late(Session& session) {
  Trainer trainer(session);
  trainer.train(2);
  session.barrier();
  if (!session.is_chief()) kill(getpid(), SIGSTOP);
  const std::jthread hindrance([] {
    flockfile(stderr);
    sleep_for(12s);
    funlockfile(stderr);
  });
  trainer.train(1);
}

std::function<void(Session&)> save_on_request(std::chrono::seconds saving_time) {
  return [=](Session& session) {
    Trainer trainer(session);
    int step = 0;
    while (!session.should_stop()) {
      sleep_for(step % session.size() == session.rank() ? 30ms : 0ms);
      trainer.train(1);
      fmt::print("step {}\n", ++step);
      static_cast<void>(std::fflush(stdout));
    }
    sleep_for(saving_time);
    fmt::print("saved step {}\n", step);
  };
}

/// Worker 1 takes 50 steps with that pause before each, and the chief so many with none.
std::function<void(Session&)> straggle(std::chrono::milliseconds pause, int chiefs_steps) {
  return [=](Session& session) {
    float weight = 0;
    const Tensor view(&weight, {1});
    Store store = session.add_store({{"w", view}});
    for (int step = 0; step < (session.is_chief() ? chiefs_steps : 50); ++step) {
      if (!session.is_chief()) sleep_for(pause);
      store.claim_step(1000);
      store.push(0, view);
      store.pull(0, view);
    }
    const std::int64_t steps = store.finish();
    if (session.is_chief()) fmt::print("{} steps\n", steps);
  };
}

/// A program that does not use `run`, and that hides the failure of its job.
int catch_failure() {
  Session session;
  try {
    mishap(throw_late_in_step, false)(session);
  } catch (const JobFailed& error) {
    sleep_for(8s);  // It saves.
    fmt::print("job failed: {}\n", error.what());
  } catch (const std::exception& error) {
    fmt::print("caught: {}\n", error.what());
  }
  std::fflush(stdout);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string name = argc >= 2 ? argv[1] : "";
  if (name == "catch_failure") return catch_failure();
  const std::map<std::string, std::function<void(Session&)>> scenarios{
      {"place", print_place},
      {"random_delays", random_delays},
      {"huge_tensor", huge_tensor},
      {"idle", idle},
      {"drift", drift},
      {"all_throw", [](Session&) { throw std::runtime_error("no such file"); }},
      {"throw", mishap(throw_in_step, false)},
      {"throw_while_chief_sleeps", mishap(throw_in_step, true)},
      {"throw_and_unwind_slowly", throw_and_unwind_slowly},
      {"exit_while_chief_sleeps", mishap([](Trainer&) { std::exit(0); }, true)},
      {"fail_while_chief_sleeps", mishap([](Trainer&) { std::exit(1); }, true)},
      {"die_while_chief_sleeps", mishap([](Trainer&) { kill(getpid(), SIGKILL); }, true)},
      {"until_stopped", until_stopped},
      {"save_slowly", save_on_request(5s)},
      {"save_for_ever", save_on_request(1h)},
      {"stale_stall", straggle(1h, 10)},
      {"stale_straggler", straggle(250ms, 0)},
      {"finish_early", mishap([](Trainer&) {}, false)},
      {"stall", mishap([](Trainer&) { sleep_for(1h); }, false)},
      {"slow", mishap([](Trainer& trainer) { sleep_for(9s), trainer.train(1); }, false)},
      {"freeze_while_chief_is_late", freeze_while_chief_is_late},
      {"freeze", mishap([](Trainer&) { kill(getpid(), SIGSTOP); }, false)},
  };
  return run({}, scenarios.at(name));
}

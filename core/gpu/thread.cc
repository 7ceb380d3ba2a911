#include "core/gpu/thread.h"

#include <algorithm>

#include "core/base/clock.h"
#include "core/base/quiet_thread.h"
#include "core/keeper/watchdog.h"

namespace poseidon {
namespace {

struct Cancelled {};

constexpr std::size_t number_of(Queue queue) { return static_cast<std::size_t>(queue); }

/// A fraction of the quiet so far. At the end of backward, the GPU idles for as long as this thread oversleeps.
std::chrono::nanoseconds nap_since(Clock::time_point last_change) {
  using namespace std::chrono_literals;
  return std::clamp<std::chrono::nanoseconds>((Clock::now() - last_change) / 512, 10us, 1ms);
}

}  // namespace

GpuThread::GpuThread(Driver& driver, std::function<void()> wake, double patience_s)
    : driver_(driver),
      wake_(std::move(wake)),
      patience_s_(patience_s),
      thread_(start_quiet_thread("psd-gpu", [this] { live(); })) {}

void GpuThread::add(Command command) {
  command.done->add();
  ++open_commands_[number_of(command.queue)];
  const std::lock_guard lock(mutex_);
  new_.push_back(std::move(command));
  changed_.notify_one();
}

void GpuThread::start(Queue queue, std::function<void()> action, Latch& done) {
  add({queue, std::move(action), nullptr, &done});
}

Task GpuThread::run(Queue queue, std::function<void()> action) {
  Latch done;
  start(queue, std::move(action), done);
  co_await done;
}

Task GpuThread::pass(Driver::Event event) {
  Latch done;
  add({Queue::work, nullptr, event, &done});
  co_await done;
}

bool GpuThread::poll() {
  const std::lock_guard lock(mutex_);
  if (fault_) throw DriverError(*fault_);
  const bool any = !finished_.empty();
  for (const auto& [queue, done] : std::exchange(finished_, {})) {
    --open_commands_[number_of(queue)];
    done->count_down();
  }
  return any;
}

std::string_view GpuThread::awaited() const {
  if (open_commands_[number_of(Queue::traffic)] > 0) return "NCCL";
  return std::ranges::max(open_commands_) > 0 ? "the GPU" : "";
}

void GpuThread::cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  changed_.notify_one();
}

void GpuThread::stop() {
  if (!thread_.joinable()) return;
  cancel();
  const Watchdog watchdog(patience_s_, "a call to CUDA or NCCL has not returned ('timeout')");
  thread_.join();
}

void GpuThread::nap(std::chrono::nanoseconds length) {
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, length, [&] { return cancelled_; })) throw Cancelled();
}

bool GpuThread::is_nccl_ready() {
  try {
    return nccl_->is_ready();
  } catch (const DriverError&) {
    // It may only be the echo of another rank's abort. That rank's notice, with the cause, is then on its way.
    nap(std::chrono::seconds(1));
    throw;
  }
}

void GpuThread::connect(ConstBytes id, int worker, int workers) {
  nccl_ = driver_.connect(id, worker, workers);
  call_nccl([](Nccl& /*nccl*/) {});
}

void GpuThread::call_nccl(const std::function<void(Nccl&)>& call) {
  call(*nccl_);
  for (const auto start = Clock::now(); !is_nccl_ready(); collect()) nap(nap_since(start));
}

/// A queue keeps its order, so only its first event needs asking.
bool GpuThread::collect() {
  std::vector<std::pair<Queue, Latch*>> finished;
  for (std::deque<Command>& commands : queued_) {
    for (; !commands.empty() && driver_.has_passed(commands.front().event); commands.pop_front()) {
      finished.emplace_back(commands.front().queue, commands.front().done);
    }
  }
  // After the events, since a kernel that has met an error may end as if it had not.
  const bool has_traffic = !queued_[number_of(Queue::traffic)].empty() ||
                           std::ranges::any_of(finished, [](const auto& each) { return each.first == Queue::traffic; });
  if (nccl_ && has_traffic) is_nccl_ready();
  if (finished.empty()) return false;
  {
    const std::lock_guard lock(mutex_);
    finished_.insert(finished_.end(), finished.begin(), finished.end());
  }
  wake_();
  return true;
}

void GpuThread::serve() {
  driver_.adopt_thread();
  for (auto last_change = Clock::now();;) {
    std::deque<Command> commands;
    {
      std::unique_lock lock(mutex_);
      const auto has_news = [&] { return cancelled_ || !new_.empty(); };
      if (std::ranges::all_of(queued_, [](const auto& queue) { return queue.empty(); })) {
        changed_.wait(lock, has_news);
      } else {
        changed_.wait_for(lock, nap_since(last_change), has_news);
      }
      if (cancelled_) return;
      commands.swap(new_);
    }
    for (Command& command : commands) {
      if (command.action) {
        command.action();
        command.event = driver_.record_event(command.queue);
      }
      queued_[number_of(command.queue)].push_back(std::move(command));
    }
    if (collect() || !commands.empty()) last_change = Clock::now();
  }
}

/// The work queue follows the program's streams, which may be stuck for reasons of their own.
void GpuThread::drain() {
  constexpr double longest_s = 1.5;
  const auto start = Clock::now();
  for (const Queue queue : {Queue::traffic, Queue::upload, Queue::download, Queue::work}) {
    try {
      for (Driver::Event event = driver_.record_event(queue);
           !driver_.has_passed(event) && seconds_since(start) < longest_s;) {
        std::this_thread::sleep_for(nap_since(start));
      }
    } catch (const DriverError&) {
      continue;  // After a fault of the GPU, nothing runs on it.
    }
  }
}

void GpuThread::live() {
  try {
    serve();
  } catch (const Cancelled&) {
    // In the middle of a wait for NCCL.
  } catch (const std::exception& error) {
    std::unique_lock lock(mutex_);
    fault_ = error.what();
    lock.unlock();
    wake_();
    lock.lock();
    changed_.wait(lock, [&] { return cancelled_; });
  }
  {
    const Watchdog watchdog(patience_s_, "NCCL has not let go of the GPU ('timeout')");
    nccl_.reset();
    drain();
  }
  stopped_ = true;
  wake_();
}

}  // namespace poseidon

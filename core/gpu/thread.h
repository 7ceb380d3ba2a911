// Makes the driver's calls for the tasks, and watches for their work to finish.
//
// A driver's call can block for long: another thread's cudaFree holds it until the GPU is idle, which a running NCCL
// kernel puts off until every worker has launched its own. So the thread that tells them to must never be the one here.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/base/task.h"
#include "core/device/driver.h"
#include "core/transport/completion_queue.h"

namespace poseidon {

class GpuThread final : public CompletionQueue {
 public:
  /// `wake` asks for a poll. If the driver does not let go within `patience_s` of the end, the process is ended.
  GpuThread(Driver& driver, std::function<void()> wake, double patience_s);
  ~GpuThread() override { stop(); }

  /// Runs the actions in the order of these calls. Each counts on `done` until `queue` has done what it queued.
  /// An action may outlive a task that is given up, so it owns what it uses.
  void start(Queue queue, std::function<void()> action, Latch& done);
  Task run(Queue queue, std::function<void()> action);
  /// Waits for an event on `Queue::work`.
  Task pass(Driver::Event event);

  /// For actions. Each returns once NCCL is ready for the next call.
  void connect(ConstBytes id, int worker, int workers);
  void call_nccl(const std::function<void(Nccl&)>& call);

  /// Cancels, and waits for the thread's end.
  void stop();

  bool poll() override;
  [[nodiscard]] std::string_view awaited() const override;
  void cancel() override;
  [[nodiscard]] bool has_stopped() const override { return stopped_; }

 private:
  struct Command {
    Queue queue = Queue::work;
    std::function<void()> action;
    Driver::Event event = nullptr;
    Latch* done = nullptr;
  };

  void add(Command command);
  void live();
  void serve();
  bool collect();
  bool is_nccl_ready();
  void drain();
  /// Throws if the thread is cancelled meanwhile.
  void nap(std::chrono::nanoseconds length);

  Driver& driver_;
  std::function<void()> wake_;
  double patience_s_;

  /// The transport's thread has this.
  std::array<std::size_t, queue_count> open_commands_{};

  std::mutex mutex_;  ///< Guards this group.
  std::condition_variable changed_;
  std::deque<Command> new_;
  std::vector<std::pair<Queue, Latch*>> finished_;
  std::optional<std::string> fault_;
  bool cancelled_ = false;

  /// The thread itself has these.
  std::array<std::deque<Command>, queue_count> queued_;
  std::unique_ptr<Nccl> nccl_;

  std::atomic<bool> stopped_ = false;
  std::thread thread_;
};

}  // namespace poseidon

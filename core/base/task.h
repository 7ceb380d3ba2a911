// Coroutines, so that an exchange reads as the sequence of steps that it is, while one thread runs many of them.
//
// Everything here belongs to whichever thread is making progress. An exception that leaves a task comes out of
// `Executor::run`, and ends the job: no task is resumed after it.
#pragma once

#include <coroutine>
#include <cstddef>
#include <deque>
#include <functional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace poseidon {

class Executor;

/// A coroutine that has not started. Await it, or give it to `Executor::spawn`.
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct promise_type {
    Executor* executor = nullptr;
    Handle parent;

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { throw; }
  };

  [[nodiscard]] bool await_ready() const noexcept { return false; }
  void await_suspend(Handle parent) const;
  void await_resume() const noexcept {}

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (handle_) handle_.destroy();
  }

 private:
  friend class Executor;
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

/// Counts things that are under way. One task may await it, and goes on when the count is zero.
class Latch {
 public:
  Latch() = default;
  Latch(const Latch&) = delete;
  Latch& operator=(const Latch&) = delete;

  void add() { ++pending_; }
  void count_down();
  [[nodiscard]] bool is_done() const { return pending_ == 0; }

  struct Awaiter {
    Latch* latch;

    [[nodiscard]] bool await_ready() const noexcept { return latch->pending_ == 0; }
    void await_suspend(Task::Handle waiter) const noexcept { latch->waiter_ = waiter; }
    void await_resume() const noexcept {}
  };
  Awaiter operator co_await() { return {this}; }

 private:
  std::size_t pending_ = 0;
  Task::Handle waiter_;
};

/// Any number of tasks may await it, and they go on once it is open. Copy it only while it is open.
class Gate {
 public:
  void shut() { is_open_ = false; }
  void open();

  struct Awaiter {
    const Gate* gate;

    [[nodiscard]] bool await_ready() const noexcept { return gate->is_open_; }
    void await_suspend(Task::Handle waiter) const { gate->waiters_.push_back(waiter); }
    void await_resume() const noexcept {}
  };
  Awaiter operator co_await() const { return {this}; }

 private:
  bool is_open_ = true;
  mutable std::vector<Task::Handle> waiters_;
};

/// Owns the running tasks, and resumes them one at a time, in the order in which they became ready.
class Executor {
 public:
  void spawn(Task task);
  /// The task counts on `done` until it ends.
  void spawn(Task task, Latch& done);

  /// Does `work`, which would hold the other tasks up, on a thread of its own.
  Task run_aside(std::function<void()> work);
  /// Returns once no such work touches its memory any more.
  void wait_for_work_aside() const;

  /// Resumes tasks until none is ready. Returns whether there was any.
  bool run();
  /// Destroys every task where it stands.
  void clear();
  [[nodiscard]] bool idle() const { return tasks_.empty(); }

  void make_ready(Task::Handle task) { ready_.push_back(task); }

 private:
  struct WorkAside;

  std::vector<WorkAside*> aside_;  ///< Each lies in its task's frame.
  std::deque<Task::Handle> ready_;
  std::unordered_map<void*, Task> tasks_;
};

}  // namespace poseidon

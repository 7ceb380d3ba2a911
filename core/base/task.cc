#include "core/base/task.h"

#include <future>

#include "core/base/quiet_thread.h"

namespace poseidon {
namespace {

Task count_down_after(Task task, Latch& done) {
  co_await task;
  done.count_down();
}

}  // namespace

void Task::await_suspend(Handle parent) const {
  handle_.promise().executor = parent.promise().executor;
  handle_.promise().parent = parent;
  handle_.promise().executor->make_ready(handle_);
}

void Latch::count_down() {
  if (--pending_ > 0 || !waiter_) return;
  const Task::Handle waiter = std::exchange(waiter_, {});
  waiter.promise().executor->make_ready(waiter);
}

void Gate::open() {
  is_open_ = true;
  for (const Task::Handle waiter : std::exchange(waiters_, {})) waiter.promise().executor->make_ready(waiter);
}

void Executor::spawn(Task task) {
  const Task::Handle handle = task.handle_;
  handle.promise().executor = this;
  tasks_.emplace(handle.address(), std::move(task));
  make_ready(handle);
}

void Executor::spawn(Task task, Latch& done) {
  done.add();
  spawn(count_down_after(std::move(task), done));
}

struct Executor::WorkAside {
  std::future<void> result;
  Latch done;
};

Task Executor::run_aside(std::function<void()> work) {
  WorkAside aside;
  {
    const SignalsBlocked blocked;
    aside.result = std::async(std::launch::async, std::move(work));
  }
  aside.done.add();
  aside_.push_back(&aside);
  co_await aside.done;
  aside.result.get();
}

void Executor::wait_for_work_aside() const {
  for (const WorkAside* aside : aside_) aside->result.wait();
}

bool Executor::run() {
  std::erase_if(aside_, [](WorkAside* aside) {
    const bool is_done = aside->result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    if (is_done) aside->done.count_down();
    return is_done;
  });
  const bool any = !ready_.empty();
  while (!ready_.empty()) {
    const Task::Handle task = ready_.front();
    ready_.pop_front();
    task.resume();
    if (!task.done()) continue;
    if (task.promise().parent) {
      make_ready(task.promise().parent);
    } else {
      tasks_.erase(task.address());
    }
  }
  return any;
}

void Executor::clear() {
  wait_for_work_aside();
  aside_.clear();
  ready_.clear();
  tasks_.clear();
}

}  // namespace poseidon

// The lock is on a file in the folder, since NFS keeps a lock on the folder itself to one host.
#include "runtime/checkpoint/folder_lock.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poseidon/error.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "core/base/clock.h"
#include "core/base/hostname.h"
#include "core/base/log.h"

namespace poseidon {
namespace {

constexpr const char* lock_name = ".lock";

bool is_file_at(int descriptor, const std::filesystem::path& path) {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 && opened.st_dev == named.st_dev &&
         opened.st_ino == named.st_ino;
}

/// The lock files that this process holds.
class HeldLocks {
 public:
  /// It is never destroyed, as a lock may be dropped after `main` has ended.
  static HeldLocks& all() {
    static auto* const locks = new HeldLocks();
    return *locks;
  }

  /// Null if another process has it.
  std::shared_ptr<const void> try_to_take(const std::filesystem::path& path) {
    const std::scoped_lock guard(mutex_);
    for (const auto& [descriptor, held] : held_) {
      if (!is_file_at(descriptor, path)) continue;
      if (std::shared_ptr<const void> lock = held.lock.lock()) return lock;
    }
    const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (descriptor < 0) throw std::system_error(errno, std::generic_category());
    const int refusal = flock(descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    // The last holder may have removed the file since it was opened.
    if (refusal == EWOULDBLOCK || !is_file_at(descriptor, path)) {
      close(descriptor);
      return nullptr;
    }
    if (refusal != 0) {
      log_line(fmt::format("warning: the file system cannot lock {} ({}), so see that no other job uses that folder",
                           path.string(), std::generic_category().message(refusal)));
    }
    std::ofstream(path) << fmt::format("process {} on {}\n", getpid(), own_hostname());
    std::shared_ptr<const void> lock(this, [descriptor](HeldLocks* locks) { locks->release(descriptor); });
    held_[descriptor] = {path, lock};
    return lock;
  }

 private:
  struct Held {
    std::filesystem::path path;
    std::weak_ptr<const void> lock;
  };

  HeldLocks() {
    pthread_atfork([] { all().mutex_.lock(); }, [] { all().mutex_.unlock(); },
                   [] {
                     for (const auto& [descriptor, held] : std::exchange(all().held_, {})) close(descriptor);
                     all().mutex_.unlock();
                   });
    // An interpreter may end without dropping its objects.
    static_cast<void>(std::atexit([] {
      const std::scoped_lock guard(all().mutex_);
      while (!all().held_.empty()) all().remove(all().held_.begin()->first);
    }));
  }

  void release(int descriptor) {
    const std::scoped_lock guard(mutex_);
    if (held_.contains(descriptor) && held_.at(descriptor).lock.expired()) remove(descriptor);
  }

  void remove(int descriptor) {
    const std::filesystem::path path = held_.extract(descriptor).mapped().path;
    if (is_file_at(descriptor, path)) unlink(path.c_str());
    close(descriptor);
  }

  std::mutex mutex_;
  std::map<int, Held> held_;
};

}  // namespace

std::string lock_holder(const std::filesystem::path& folder) {
  std::string holder;
  std::getline(std::ifstream(folder / lock_name), holder);
  return holder;
}

std::shared_ptr<const void> lock_folder(const std::filesystem::path& folder, std::chrono::seconds patience) {
  const std::filesystem::path path = folder / lock_name;
  for (const auto deadline = Clock::now() + patience; Clock::now() < deadline;) {
    if (std::shared_ptr<const void> lock = HeldLocks::all().try_to_take(path)) return lock;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  const std::string holder = lock_holder(folder);
  throw Error(
      fmt::format("another job ({:.100}) is using the checkpoint folder {}. Give this job a folder of its own, "
                  "or wait until that one has ended",
                  holder.empty() ? "which is starting" : holder, folder.string()));
}

}  // namespace poseidon

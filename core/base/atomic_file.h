// Replaces a file whole or not at all, whenever the process or its host dies. Failures throw std::system_error.
#pragma once

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>
#include <ext/stdio_filebuf.h>

#include <filesystem>
#include <ostream>
#include <random>
#include <system_error>

namespace poseidon {

/// Returns the result of a system call, unless the call has failed.
inline int checked_call(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

/// Makes the folder's list of names last. Some file systems cannot, and need not.
inline void sync_folder(const std::filesystem::path& folder) {
  __gnu_cxx::stdio_filebuf<char> opened(open(folder.c_str(), O_RDONLY | O_CLOEXEC), std::ios::in);
  if (opened.is_open() && fsync(opened.fd()) != 0 && errno != EINVAL) checked_call(-1);
}

/// A stream into a *draft* beside the target. `commit` gives the draft the target's name; otherwise it is removed.
class AtomicFile : public std::ostream {
 public:
  /// A draft's name is this, the target's name, and a random number.
  static constexpr std::string_view draft_prefix = ".partial-";

  explicit AtomicFile(const std::filesystem::path& target, mode_t mode = 0666)
      : target_(absolute(target)),
        draft_(target_.parent_path() / fmt::format("{}{}-{:08x}", draft_prefix,
                                                   target_.filename().native().substr(0, 100), std::random_device()())),
        file_(checked_call(open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)), std::ios::out) {
    rdbuf(&file_);
  }
  ~AtomicFile() override { unlink(draft_.c_str()); }

  void commit() {
    checked_call(flush() ? fsync(file_.fd()) : -1);
    std::filesystem::rename(draft_, target_);
    sync_folder(target_.parent_path());
  }

 private:
  std::filesystem::path target_;
  std::filesystem::path draft_;
  __gnu_cxx::stdio_filebuf<char> file_;
};

}  // namespace poseidon

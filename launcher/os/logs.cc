#include "launcher/os/logs.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>
#include <filesystem>

#include "launcher/os/stop_signal.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;

constexpr int append_flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC;

std::tm local_time() { return fmt::localtime(std::time(nullptr)); }

/// Returns false if it was there. Whoever may write in its parent may write in it: on a shared file system, the ranks
/// can be another user's than the launcher.
bool make_folder(const fs::path& folder) {
  struct stat parent {};
  if (stat(folder.parent_path().c_str(), &parent) != 0) {
    if (errno == ENOENT) make_folder(folder.parent_path());
    stat(folder.parent_path().c_str(), &parent);
  }
  if (mkdir(folder.c_str(), 0777) != 0) {
    if (errno == EEXIST) return false;
    throw_errno(
        fmt::format("cannot make the folder {} for the logs (choose another with -o)", shell_quote(folder.string())));
  }
  if ((parent.st_mode & (S_IWGRP | S_IWOTH)) != 0) chmod(folder.c_str(), parent.st_mode | S_IRWXU | S_ISVTX);
  return true;
}

}  // namespace

std::string make_new_log_folder(const std::string& out) {
  const std::string name =
      fs::absolute(fs::path(out) / fmt::format("poseidon_log_{:%Y%m%d_%H%M%S}", local_time())).lexically_normal();
  std::string folder = name;
  for (int number = 2; !make_folder(folder); ++number) folder = fmt::format("{}_{}", name, number);
  return folder;
}

Descriptor open_log(const std::string& folder, const std::string& name) {
  make_folder(folder);
  const std::string path = folder + '/' + name;
  const std::string what = "cannot write " + shell_quote(path);
  return {open(path.c_str(), append_flags | O_NOFOLLOW, 0666), what};
}

void check_log_folder(const std::string& folder) {
  fs::path nearest = folder;
  while (access(nearest.c_str(), F_OK) != 0 && errno == ENOENT) nearest = nearest.parent_path();
  const std::string what =
      fmt::format("cannot write the logs in {} (choose another folder with -o)", shell_quote(nearest.string()));
  if (access((nearest / ".").c_str(), W_OK | X_OK) != 0) throw_errno(what);
}

void write_dated(const Descriptor& log, std::string_view text) {
  const std::string date = fmt::format("{:%F %T}", local_time());
  std::string lines;
  for (const std::string& line : split(text, '\n')) lines += fmt::format("{} [{}] {}\n", date, getpid(), line);
  write_all(log.get(), lines);
}

RunLog::RunLog() : file_(open("poseidon_run.log", append_flags, 0666)) {
  if (!file_) say("warning: cannot write poseidon_run.log: " + std::generic_category().message(errno));
}

std::string RunLog::last_said() const {
  const std::lock_guard lock(mutex_);
  return last_said_;
}

void RunLog::say(std::string_view text) const {
  const std::lock_guard lock(mutex_);
  last_said_ = text;
  note(text);
  write_until_stopped(STDERR_FILENO, fmt::format("psd_run: {}\n", text));
}

}  // namespace poseidon::launcher

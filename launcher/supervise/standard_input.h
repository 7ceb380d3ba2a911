// psd_run's standard input, on its way to the chief. A piece of a file or a pipe is only looked at, and is taken once
// the chief has read it. So a job that reads nothing leaves it all to the next command, as in `while read name`.
#pragma once

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <optional>
#include <string>

#include "launcher/os/descriptor.h"

namespace poseidon::launcher {

class StandardInput {
 public:
  /// The chief has read the last piece.
  void ask() {
    if (seen_bytes_ > 0 && read(STDIN_FILENO, piece_.data(), std::exchange(seen_bytes_, 0)) < 0) return;
    is_asked_ = true;
  }

  /// Readable when `next` has an answer. A job in the background would be suspended for reading its terminal, and
  /// a terminal that gives single keys is a pager's.
  [[nodiscard]] int descriptor() const {
    const pid_t foreground = tcgetpgrp(STDIN_FILENO);
    termios modes{};
    const bool is_pagers = tcgetattr(STDIN_FILENO, &modes) == 0 && (modes.c_lflag & ICANON) == 0;
    return is_asked_ && !is_pagers && (foreground < 0 || foreground == getpgrp()) ? STDIN_FILENO : -1;
  }

  /// The piece that was asked for, if it has come. It is empty at the end. This never waits.
  std::optional<std::string> next() {
    if (descriptor() < 0 || !wait_readable(descriptor(), 0)) return std::nullopt;
    const ssize_t size = look();
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    is_asked_ = false;
    return std::string(piece_.data(), std::max<ssize_t>(size, 0));
  }

 private:
  ssize_t look() {
    struct stat source {};
    fstat(STDIN_FILENO, &source);
    ssize_t size = 0;
    if (S_ISREG(source.st_mode)) {
      size = pread(STDIN_FILENO, piece_.data(), piece_.size(), lseek(STDIN_FILENO, 0, SEEK_CUR));
    } else if (S_ISSOCK(source.st_mode)) {
      size = recv(STDIN_FILENO, piece_.data(), piece_.size(), MSG_PEEK | MSG_DONTWAIT);
    } else if (S_ISFIFO(source.st_mode)) {
      size = look_into_pipe();
    } else {
      return read(STDIN_FILENO, piece_.data(), piece_.size());
    }
    seen_bytes_ = std::max<ssize_t>(size, 0);
    return size;
  }

  ssize_t look_into_pipe() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return -1;
    const Descriptor from(ends[0]);
    const Descriptor to(ends[1]);
    const ssize_t size = tee(STDIN_FILENO, to.get(), piece_.size(), SPLICE_F_NONBLOCK);
    return size > 0 ? read(from.get(), piece_.data(), size) : size;
  }

  std::array<char, 65536> piece_{};
  std::size_t seen_bytes_ = 0;
  bool is_asked_ = false;
};

}  // namespace poseidon::launcher

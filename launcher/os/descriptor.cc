#include "launcher/os/descriptor.h"

#include <poll.h>
#include <poseidon/error.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <fstream>

#include "core/base/atomic_file.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

void throw_errno(std::string_view what) {
  const std::string cause = std::generic_category().message(errno);
  throw Error(std::string(what) + ": " + cause);
}

Descriptor::Descriptor(int number, std::string_view what) : number_(number) {
  if (number < 0) throw_errno(what);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void allow_many_descriptors() {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < files.rlim_max) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

bool write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN || errno == EINTR) {
      // A terminal or a pipe may have been left non-blocking by another program that shares it.
      pollfd full{descriptor, POLLOUT, 0};
      poll(&full, 1, -1);
    } else {
      return false;
    }
  }
  return true;
}

void write_file(const std::string& path, std::string_view text, const std::string& what, mode_t mode) try {
  AtomicFile file(path, mode);
  file << text;
  file.commit();
} catch (const std::system_error& error) {
  throw Error(what + ": " + error.code().message());
}

std::string first_line_of(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

bool wait_readable(std::span<const int> descriptors, double patience_s) {
  std::vector<pollfd> polled;
  for (const int descriptor : descriptors) polled.push_back({descriptor, POLLIN, 0});
  return poll(polled.data(), polled.size(), static_cast<int>(std::ceil(std::max(patience_s, 0.0) * 1000))) > 0;
}

bool wait_readable(int descriptor, double patience_s) { return wait_readable({&descriptor, 1}, patience_s); }

std::string Reader::take() {
  if (ended() || !wait_readable(source_.get(), 0)) return {};
  std::array<char, 65536> chunk;
  const ssize_t size = read(source_.get(), chunk.data(), chunk.size());
  broke_ = size < 0 && errno != EINTR && errno != EAGAIN;
  if (size == 0 || broke_) source_ = {};
  return {chunk.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
}

std::vector<std::string> Reader::take_lines() {
  constexpr std::size_t longest_line = 1 << 20;
  open_line_ += take();
  if (ended() || open_line_.size() > longest_line) open_line_ += '\n';
  return take_whole_lines(open_line_);
}

}  // namespace poseidon::launcher

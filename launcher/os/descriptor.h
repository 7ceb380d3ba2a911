// Files, pipes and sockets.
#pragma once

#include <sys/types.h>

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace poseidon::launcher {

/// Throws Error with `what` and the text of errno.
[[noreturn]] void throw_errno(std::string_view what);

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  /// Takes the result of a call, and throws if that failed.
  Descriptor(int number, std::string_view what);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// Raises the soft limit to the hard one.
void allow_many_descriptors();

bool write_all(int descriptor, std::string_view text);

/// Replaces the file whole or not at all. Throws Error with `what` and the cause.
void write_file(const std::string& path, std::string_view text, const std::string& what, mode_t mode = 0666);
/// Empty if the file cannot be read.
std::string first_line_of(const std::string& path);

/// Whether one of them became readable in time. Negative ones are left out.
bool wait_readable(std::span<const int> descriptors, double patience_s);
bool wait_readable(int descriptor, double patience_s);

/// Reads a stream without ever waiting for it.
class Reader {
 public:
  Reader() = default;
  explicit Reader(Descriptor source) : source_(std::move(source)) {}

  /// Negative once the stream has ended.
  [[nodiscard]] int descriptor() const { return source_.get(); }
  [[nodiscard]] bool ended() const { return !source_; }
  /// Whether it has ended with an error.
  [[nodiscard]] bool broke() const { return broke_; }

  /// Some of what has come. Empty if nothing has.
  std::string take();
  /// The lines that this completes. One of more than a MiB comes in pieces.
  std::vector<std::string> take_lines();

 private:
  Descriptor source_;
  bool broke_ = false;
  std::string open_line_;
};

}  // namespace poseidon::launcher

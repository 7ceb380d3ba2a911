// The keeper's end of the chief's standard input. It asks psd_run for a piece whenever the command has read the last.
#pragma once

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <string>

#include "core/base/clock.h"
#include "launcher/os/descriptor.h"
#include "launcher/rank/events.h"

namespace poseidon::launcher {

class RankInput {
 public:
  RankInput(Descriptor pipe, EventSender& events) : pipe_(std::move(pipe)), events_(events) {
    fcntl(pipe_.get(), F_SETFL, O_NONBLOCK);
  }

  /// An empty piece is the input's end.
  void give(const std::string& piece) {
    unwritten_ = piece;
    has_asked_ = false;
    if (piece.empty()) pipe_ = {};
  }

  /// Returns whether to call it again very soon, since the command is reading.
  bool tend() {
    if (!pipe_ || has_asked_) return false;
    if (const ssize_t size = write(pipe_.get(), unwritten_.data(), unwritten_.size()); size > 0)
      unwritten_.erase(0, size);
    if (int unread = 0; unwritten_.empty() && ioctl(pipe_.get(), FIONREAD, &unread) == 0 && unread == 0) {
      events_.send("input");
      has_asked_ = true;
      asked_at_ = Clock::now();
    }
    return seconds_since(asked_at_) < 1;
  }

 private:
  Descriptor pipe_;
  EventSender& events_;
  std::string unwritten_;
  bool has_asked_ = false;
  Clock::time_point asked_at_;
};

}  // namespace poseidon::launcher

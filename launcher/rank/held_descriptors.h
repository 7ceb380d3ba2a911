// The pipes and sockets that a keeper holds open for its program.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/base/clock.h"
#include "core/keeper/status_page.h"
#include "launcher/os/descriptor.h"

namespace poseidon::launcher {

/// In `python train.py | tee log`, a stop signal ends `tee` at once, and the program's next print would fail before it
/// has saved. So the keeper holds such pipes open, and reads them in the place of a reader that a stop has ended.
class HeldOutput {
 public:
  /// Call it often, with the rank's program, or 0. Returns the output that has no other reader. Never waits.
  std::string take(pid_t program, bool is_stopping);

 private:
  struct HeldPipe {
    std::filesystem::path name;    ///< As in "pipe:[1234]".
    std::filesystem::path reader;  ///< Another process's descriptor, under /proc. Empty once there is none.
    Reader own_end;
    std::optional<Clock::time_point> left_at = {};
  };

  void hold(const std::filesystem::path& stream);

  pid_t program_ = 0;
  std::vector<HeldPipe> pipes_;
};

/// The keeper's copies of its program's connections to the other ranks. core/keeper/connections.h says why it has them.
class HeldConnections {
 public:
  /// Tells the page where to send them.
  explicit HeldConnections(StatusPage& page);

  /// Readable when `take` has work to do.
  [[nodiscard]] int descriptor() const { return socket_.get(); }
  /// Never waits.
  void take();

 private:
  Descriptor socket_;
  std::vector<Descriptor> held_;
};

}  // namespace poseidon::launcher

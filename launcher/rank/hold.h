// Holds a rank's command back while an earlier attempt trains. All that comes before the command then costs that no
// time.
//
// The command inherits a socket, whose number is in a variable. It writes a byte when it is ready, and goes on when it
// has read one. Python does that itself, once it has run the imports at the top of its script: see
// python/poseidon_hold.py. For any other program, `psd_run @hold` does it.
#pragma once

#include "core/settings/config.h"
#include "launcher/job/workload.h"
#include "launcher/os/descriptor.h"

namespace poseidon::launcher {

class Hold {
 public:
  /// Changes the command so that it waits.
  void apply(const Workload& workload, Words& argv, Environment& environment);

  [[nodiscard]] bool is_on() const { return static_cast<bool>(theirs_); }
  /// Readable when the command is ready.
  [[nodiscard]] int descriptor() const { return is_ready_ ? -1 : ours_.get(); }
  /// True once, when the command has become ready.
  bool take_readiness();
  void release();

 private:
  Descriptor ours_;
  Descriptor theirs_;
  bool is_ready_ = false;
};

/// `psd_run @hold -- COMMAND...`
[[noreturn]] void become_held_command(const Words& arguments);

}  // namespace poseidon::launcher

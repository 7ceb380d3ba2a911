// What a rank's keeper tells psd_run. Events are lines of Fields on the keeper's standard error, which mpirun gathers,
// so they need no connection of their own, and do not depend on the master.
//
// Each has `rank`, the session's `state`, and one of these as `event`:
//   started   With `hostname`
//   opened    The command has begun to open a session
//   print     `text` is for the terminal
//   cause     `text` is the error that the runtime printed
//   ended     The command has ended by itself, with `status` or by `signal`, after `step` steps
//   stopped   The keeper was told to end it
//   tail      `text` is the log's last lines, or more of them if `continued`
// psd_run adds `lost` for a rank whose lifeline has broken.
#pragma once

#include <string>
#include <string_view>

#include "core/status_page.h"
#include "launcher/fields.h"

namespace poseidon::launcher {

class EventSender {
 public:
  /// Encoded, this much text still fits the 4 KiB that mpirun passes on in one piece.
  static constexpr std::size_t longest_text = 1250;

  EventSender(int rank, const StatusPage& page);

  void send(const char* event, Fields details = {}) const;
  /// In as many events as it takes.
  void send_text(const char* event, std::string_view text) const;

 private:
  int rank_;
  const StatusPage& page_;
};

}  // namespace poseidon::launcher

// What a rank and psd_run tell each other. It is shared memory, so telling costs a store, and never waits.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "core/settings/compression.h"

namespace poseidon {

/// The variable that names the page's file.
constexpr const char* status_page_variable = "POSEIDON_STATUS_PAGE";
/// psd_run sets TORCHELASTIC_RUN_ID, as torchrun does. This copy of the value tells the two apart.
constexpr const char* own_run_id_variable = "_POSEIDON_RUN_ID";

/// As many as Linux passes at once.
constexpr std::size_t sockets_per_message = 253;

enum class SessionState : std::uint8_t { none, opening, open, closing, closed, failed };

/// An error that a rank has printed.
struct RankError {
  std::string text;
  int culprit = -1;  ///< The rank at fault, if that is known to be another.
};

/// The checkpoint that a job has read or written last. A step of 0 is none.
struct LastSaved {
  std::int64_t step = 0;
  std::uint64_t run = 0;  ///< See runtime/checkpoint/origin.h.
  std::int64_t resumes = 0;
  std::uint32_t folder = 0;  ///< The checksum of its name, since a program may have several.

  bool operator==(const LastSaved&) const = default;
};

/// All zero bytes are a page that nobody has written to.
class StatusPage {
 public:
  std::atomic<SessionState> state = SessionState::none;

  /// False without psd_run. A keeper sees to its rank's end, and takes its connections at that Unix socket.
  bool has_keeper = false;
  std::array<char, 6> keepers_address{};
  /// The rank's *program*: the process that has opened a session last.
  std::atomic<pid_t> program = 0;

  std::atomic<bool> stop_is_requested = false;
  /// Whether that is for a resize for which nobody waits, so that the program may choose a good moment.
  std::atomic<bool> stop_can_wait = false;
  /// Whether the program has ever asked about that, and whether it has been told yes.
  std::atomic<bool> heeds_stop = false;
  std::atomic<bool> has_seen_stop = false;

  /// The signal that was taken as a request to stop, and whether the program was among those that it came to.
  std::atomic<int> caught_signal = 0;
  std::atomic<bool> is_owed_signal = false;
  /// From the keeper: stop signals are now to have their usual effect.
  std::atomic<bool> signals_pass = false;

  /// From the keeper: the job has failed elsewhere. Only the first cause counts.
  void tell_of_failure(const std::string& cause);
  [[nodiscard]] std::optional<std::string> failure_elsewhere() const;
  /// Whether the program knows that its job has failed, and so may be saving.
  std::atomic<bool> has_seen_failure = false;

  /// For the keeper, which takes the newest error once.
  void post_error(const RankError& error);
  std::optional<RankError> take_error();

  /// From the chief.
  void note_saved(const LastSaved& saved);
  [[nodiscard]] LastSaved last_saved() const { return {saved_step_, saved_run_, saved_resumes_, saved_folder_}; }
  std::atomic<bool> has_failed_to_save = false;
  /// From psd_run, before the program starts: what an earlier attempt has saved, and whether that had other hosts.
  LastSaved saved_earlier;
  bool has_other_hosts = false;

  /// From the chief: whether the program resumes when it starts, and why it could not with other workers.
  std::atomic<bool> resumes = false;
  void forbid_resize(const std::string& cause);
  [[nodiscard]] std::string resize_obstacle() const { return has_obstacle_ ? obstacle_.data() : ""; }
  /// From psd_run, before a resize. The *heir* is the first worker that stays, so it must get the last checkpoint.
  void name_heir(int worker) { heir_from_one_ = worker + 1; }
  /// Negative if none was named.
  [[nodiscard]] int heir() const { return heir_from_one_ - 1; }

  std::atomic<Compression> compression = Compression();
  /// Whether this worker's host is far from all others, which are near each other.
  std::atomic<bool> has_slow_link = false;

  /// Of several models, the one with the most steps counts.
  void reach_step(std::uint64_t step) {
    if (step > step_) step_ = step;
  }
  [[nodiscard]] std::uint64_t step() const { return step_; }

  /// Waits must not overlap.
  void begin_wait() { waited_ns_ -= now_ns(); }
  void end_wait() { waited_ns_ += now_ns(); }
  /// Includes a wait that has not ended.
  [[nodiscard]] std::chrono::nanoseconds waited() const {
    const std::int64_t waited_ns = waited_ns_;
    return std::chrono::nanoseconds(waited_ns < 0 ? waited_ns + now_ns() : waited_ns);
  }

 private:
  static std::int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  std::atomic<std::uint64_t> step_ = 0;
  std::atomic<std::int64_t> waited_ns_ = 0;  ///< Negative during a wait.
  std::atomic<bool> has_failed_elsewhere_ = false;
  std::array<char, 1024> cause_{};
  std::atomic<bool> has_error_ = false;
  std::array<char, 4096> error_{};
  int culprit_ = -1;
  std::atomic<std::int64_t> saved_step_ = 0;
  std::atomic<std::uint64_t> saved_run_ = 0;
  std::atomic<std::int64_t> saved_resumes_ = 0;
  std::atomic<std::uint32_t> saved_folder_ = 0;
  std::atomic<bool> has_obstacle_ = false;
  std::array<char, 512> obstacle_{};
  std::atomic<int> heir_from_one_ = 0;
};

/// Null if the file is not a page. The mapping lasts for as long as the process.
StatusPage* map_status_page(int file);

/// This process's page. Without psd_run, nobody reads it.
StatusPage& own_status_page();
int own_status_file();

/// Prints the error, and posts it for psd_run's last line.
void log_error(const std::string& text, int culprit = -1);

/// Makes this process the program, unless another one still is. It holds a lock on the page's file for that.
void become_program();
/// The program's id, if it still runs and is not this process. Otherwise 0.
pid_t program_of(int file);

}  // namespace poseidon

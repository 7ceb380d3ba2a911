#include "launcher/ship/transfer.h"

#include <fmt/core.h>
#include <poseidon/error.h>

#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {

Transfer::Transfer(const JobSpec& job, const std::string& host, const Environment& environment, std::string request,
                   const Words& pack)
    : RemoteCommand(job.login, host, job.own_program({"psd_run", "@ship"}), environment),
      timeout_s_(std::max(job.config.timeout_s, login_patience_s)) {
  unsent_ = std::move(request);
  if (!pack.empty()) pack_.emplace(pack, environment);
}

void Transfer::run_all(std::list<Transfer>& transfers) {
  constexpr int look_ms = 500;
  while (true) {
    std::vector<pollfd> awaited{{stop_descriptor(), POLLIN, 0}};
    for (Transfer& transfer : transfers) transfer.tend(awaited);
    if (stop_signal() != 0) throw Error(stopped_by_signal());
    if (awaited.size() == 1) break;
    poll(awaited.data(), awaited.size(), look_ms);
  }
  for (Transfer& transfer : transfers) {
    if (!transfer.is_silent) transfer.close();
  }
}

void Transfer::tend(std::vector<pollfd>& awaited) {
  if (!has_ended()) hear();
  if (!has_ended()) feed();
  if (has_ended()) {
    child_.input = {};  // A host that still waits for files then lets go of its lock.
    return;
  }
  for (const int source : {child_.descriptor(), child_.output.descriptor(), child_.errors.descriptor()})
    awaited.push_back({source, POLLIN, 0});
  if (!unsent_.empty()) {
    awaited.push_back({child_.input.get(), POLLOUT, 0});
  } else if (pack_) {
    for (const int source : {pack_->descriptor(), pack_->output.descriptor(), pack_->errors.descriptor()})
      awaited.push_back({source, POLLIN, 0});
  }
}

void Transfer::feed() {
  if (pack_ && unsent_.empty()) {
    const std::optional<Exit> exit = pack_->exit();
    unsent_ = pack_->output.take();
    pack_errors_ += pack_->errors.take();
    // Status 1 says that a file has changed meanwhile, which the host finds out itself.
    if (exit && exit->code() > 1) {
      problem =
          fmt::format("tar {} on the launcher's host: {}", exit->describe(), join(split(pack_errors_, '\n'), " "));
    }
    if (exit && pack_->output.ended()) pack_.reset();
  }
  if (!unsent_.empty()) flush();
  if (unsent_.empty() && !pack_) child_.input = {};
}

void Transfer::hear() {
  const bool is_over = exit().has_value() && !wait_readable(child_.output.descriptor(), 0);
  complaints_ += child_.errors.take();
  for (const std::string& line : child_.output.take_lines()) {
    Json message = from_line(line);
    if (message.empty()) continue;  // A login script may print other lines.
    has_answered_ = true;
    heard_at_ = Clock::now();
    if (message.contains("problem")) problem = message.at("problem");
    if (message.contains("end")) result = message;
    if (message.contains("path")) entries.push_back(std::move(message));
  }
  if (has_ended() || (!is_over && seconds_since(heard_at_) < (has_answered_ ? timeout_s_ : login_patience_s))) return;
  is_silent = true;
  if (!has_answered_) {
    problem = explain_silence();
  } else if (is_over) {
    problem = fmt::format("the login {} while the folder was being shipped: {}", exit()->describe(),
                          join(split(complaints_, '\n'), " "));
  } else {
    problem = fmt::format("has been silent for {} s while the folder was being shipped", timeout_s_);
  }
}

}  // namespace poseidon::launcher

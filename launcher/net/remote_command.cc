#include "launcher/net/remote_command.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include "core/base/clock.h"
#include "launcher/job/cluster.h"
#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {

RemoteCommand::RemoteCommand(const Login& login, std::string host, const Words& argv, const Environment& environment)
    : child_(login.command(host, argv), environment), login_(login), host_(std::move(host)) {
  fcntl(child_.input.get(), F_SETFL, O_NONBLOCK);
}

void RemoteCommand::send(const Json& message) {
  if (unsent_.size() < std::size_t{1} << 20) unsent_ += to_line(message);
  flush();
}

void RemoteCommand::close() {
  child_.input = {};
  if (!child_.exit()) wait_readable(child_.descriptor(), 1);
}

void RemoteCommand::flush() {
  unsent_.erase(0, std::max<ssize_t>(write(child_.input.get(), unsent_.data(), unsent_.size()), 0));
}

bool RemoteCommand::listen() {
  flush();
  const bool over = child_.exit().has_value();
  complaints_ += child_.errors.take();
  for (const std::string& line : child_.output.take_lines()) {
    if (answer_.empty()) answer_ = from_line(line);  // A login script may print other lines.
  }
  return over || !answer_.empty();
}

void RemoteCommand::await_answers(std::span<RemoteCommand* const> commands) {
  constexpr double flush_s = 0.1;
  for (RemoteCommand* command : commands) command->answer_ = Json::object();
  for (const auto start = Clock::now(); seconds_since(start) < login_patience_s;) {
    std::vector<int> awaited{stop_descriptor()};
    for (RemoteCommand* command : commands) {
      if (command->listen()) continue;
      const Child& child = command->child_;
      awaited.insert(awaited.end(), {child.descriptor(), child.output.descriptor(), child.errors.descriptor()});
    }
    if (stop_signal() != 0) throw Error(stopped_by_signal());
    if (awaited.size() == 1) return;
    wait_readable(awaited, flush_s);
  }
}

std::string RemoteCommand::explain_silence() {
  constexpr int ssh_failed = 255;
  constexpr int refused = 2;  // As another version does, which does not know the arguments.
  constexpr int not_found = 127;
  constexpr int not_runnable = 126;
  const std::optional<Exit> exit = child_.exit();
  if (host_ != this_host && login_.by == Login::By::ssh && (!exit || exit->status == ssh_failed))
    return login_.explain(host_, exit ? complaints_ : "");
  const std::string said = join(split(trim(complaints_), '\n'), " ");
  if (exit && (exit->status == not_found || exit->status == not_runnable)) {
    return fmt::format("cannot run Poseidon ({}); install it in {}, in the virtualenv, or on the launcher's PATH", said,
                       shell_quote(own_folder()));
  }
  return fmt::format("Poseidon {}: {}{}", exit ? exit->describe() : "does not answer", said,
                     exit && exit->status == refused ? "; install the same version on every host" : "");
}

}  // namespace poseidon::launcher

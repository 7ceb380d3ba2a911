#include "launcher/tasks/login_relay.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <map>

#include "launcher/net/network.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/tasks/rendezvous_client.h"

namespace poseidon::launcher {
namespace {

class Follower {
 public:
  Follower(const Job& job, TlsLine line, Environment environment, const RunLog& log)
      : line_(std::move(line)), environment_(std::move(environment)), log_(log) {
    const std::string name = log_name(job.cluster.ranks[job.meeting->me]);
    Workload workload = job.workload;
    workload.logs = make_new_log_folder(job.workload.logs.substr(0, job.workload.logs.rfind('/') + 1));
    open_log(workload.logs, name);
    log.say("this task's log is " + shell_quote(workload.logs + '/' + name));
    ranks_log_ = Descriptor(open((workload.logs + '/' + name).c_str(), O_RDONLY | O_CLOEXEC), "cannot read " + name);

    const SocketEnds ends = ends_of(line_.descriptor());
    Fields own = workload.fields();
    own.add("login_ip", ends.mine).add("launcher_ip", ends.theirs).add("tmpdir", value_of(environment_, "TMPDIR"));
    environment_[task_variable] = own.line();
    environment_["TMPDIR"] = temporary_.path();  // Open MPI's daemons on one machine would share their files.
  }

  int run(std::vector<Fields> orders) {
    constexpr double tail_s = 0.1;
    constexpr double chiefs_answer_s = 5;
    for (;; orders = line_.take()) {
      const bool is_behind = show_output();
      for (const Fields& order : orders) {
        if (order.has("end")) return end(static_cast<int>(order.number("end")), order.text("why"));
        obey(order);
      }
      if (line_.ended()) return end(EXIT_FAILURE, "error: the chief has gone: it was killed, or is cut off");
      if (stop_signal() != 0 && !has_started_) throw Error(stopped_by_signal());
      pass_on_signals();
      if (urged_at_ && seconds_since(*urged_at_) > chiefs_answer_s)
        return end(EXIT_FAILURE, "error: the chief does not answer");
      std::vector<int> watched{line_.descriptor()};
      for (auto login = logins_.begin(); login != logins_.end();) {
        Child& child = login->second;
        watched.insert(watched.end(), {child.descriptor(), child.output.descriptor(), child.errors.descriptor()});
        login = report(login->first, child) ? std::next(login) : logins_.erase(login);
      }
      wait_readable(watched, is_behind ? 0 : tail_s);
    }
  }

 private:
  void obey(const Fields& order) {
    if (order.has("say")) log_.say(order.text("say"));
    if (order.has("run")) {
      has_started_ = true;
      logins_.try_emplace(order.text("id"), Words{"/bin/sh", "-c", order.text("run")}, environment_);
    }
    const auto login = logins_.find(order.text("id"));
    if (login == logins_.end()) return;
    Child& child = login->second;
    write_all(child.input.get(), order.text("in"));
    if (order.has("eof") || order.has("hangup")) child.input = {};
    if (order.has("hangup")) child.signal(SIGTERM);
  }

  /// Returns whether it still runs.
  bool report(const std::string& id, Child& child) {
    const std::optional<Exit> exit = child.exit();
    const Fields news{{"id", id}, {"out", child.output.take()}, {"err", child.errors.take()}};
    if (!news.text("out").empty() || !news.text("err").empty()) line_.send(news);
    if (exit) line_.send({{"id", id}, {"exit", std::to_string(exit->code())}});
    return !exit;
  }

  void pass_on_signals() {
    if (stop_signal() != 0 && !std::exchange(has_told_of_signal_, true)) {
      log_.say(signal_name(stop_signal()) + ": asking the job to stop");
      line_.send({{"signal", std::to_string(stop_signal())}});
    }
    if (is_stop_urgent() && !urged_at_) {
      urged_at_ = Clock::now();
      line_.send({{"urgent", "yes"}});
    }
  }

  /// Returns whether there may be more.
  [[nodiscard]] bool show_output() const {
    std::array<char, 65536> chunk;
    const ssize_t size = read(ranks_log_.get(), chunk.data(), chunk.size());
    if (size > 0) write_until_stopped(STDOUT_FILENO, {chunk.data(), static_cast<std::size_t>(size)});
    return size == std::ssize(chunk);
  }

  int end(int status, const std::string& why) {
    constexpr double keepers_s = 2;  // For the keeper, which ends the rank.
    end_descendants(keepers_s);
    while (show_output()) {
    }
    if (!why.empty()) log_.say(why);
    return status;
  }

  TlsLine line_;
  Environment environment_;
  const RunLog& log_;
  JobFolder temporary_;
  Descriptor ranks_log_;
  std::map<std::string, Child> logins_;
  bool has_started_ = false;
  bool has_told_of_signal_ = false;
  std::optional<Clock::time_point> urged_at_;
};

}  // namespace

int run_task(const Job& job, const MeetingKey& key, const Environment& environment, const RunLog& log) {
  Joined joined = join_leader(job, key, log);
  return Follower(job, std::move(joined.line), environment, log).run(std::move(joined.first_lines));
}

void become_evaluator(const Job& job) {
  const Workload& workload = job.workload;
  const Words argv = workload.quoted ? shell_argv(workload.command.front(), {"--distributed=False"}) : workload.command;
  setenv(variable_of("distributed").c_str(), "False", 1);
  setenv("PATH", workload.path_here().c_str(), 1);
  unsetenv(token_variable);
  execvp(argv.front().c_str(), c_strings(argv).data());
  throw_errno("cannot start " + shell_quote(argv.front()));
}

int run_login(const Words& arguments) {
  constexpr int failed = 255;  // As ssh.
  if (arguments.size() < 4) throw Error("@login needs a port, a host and a command");
  catch_stop_signals();
  Descriptor socket = connect_to("127.0.0.1", static_cast<int>(to_integer(arguments[1]).value_or(0)));
  if (!socket) throw_errno("cannot reach the chief's psd_run");
  TlsLine line(std::move(socket), value_of(process_environment(), token_variable), meeting_purpose, /*is_caller=*/true);
  line.send({{"host", arguments[2]}, {"run", join(std::span(arguments).subspan(3), " ")}});
  Reader input{Descriptor(STDIN_FILENO)};
  while (!line.ended() && stop_signal() == 0) {
    wait_readable(std::array{line.descriptor(), input.descriptor(), stop_descriptor()}, 3600);
    if (!input.ended()) {
      if (const std::string text = input.take(); !text.empty()) line.send({{"in", text}});
      if (input.ended()) line.send({{"eof", "yes"}});
    }
    for (const Fields& news : line.take()) {
      write_all(STDOUT_FILENO, news.text("out"));
      write_all(STDERR_FILENO, news.text("err"));
      if (news.has("exit")) return static_cast<int>(news.number("exit"));
    }
  }
  write_all(STDERR_FILENO, "the task has gone\n");
  return failed;
}

}  // namespace poseidon::launcher

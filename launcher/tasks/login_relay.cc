// A stand-in for ssh and sshd: a task other than the chief runs what the chief's logins ask for. A login sends `in` and
// `eof`, and gets `out`, `err` and `exit`.
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <map>

#include "core/settings/original.h"
#include "launcher/net/network.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/tasks/rendezvous_client.h"

namespace poseidon::launcher {
namespace {

class LoginServer {
 public:
  LoginServer(const JobSpec& job, TlsConnection chief, Environment environment, Succession& known, const RunLog& log)
      : chief_(std::move(chief)), environment_(std::move(environment)), known_(known), log_(log) {
    Workload workload = job.workload;
    log_folder_ = workload.logs = make_new_log_folder(job.out);

    const SocketEnds ends = ends_of(chief_.descriptor());
    environment_[task_variable] = to_line({{"workload", workload},
                                           {"login_ip", ends.mine},
                                           {"launcher_ip", ends.theirs},
                                           {"tmpdir", value_of(environment_, "TMPDIR")}});
    environment_["TMPDIR"] = temporary_.path();  // Open MPI's daemons on one machine would share their files.
  }

  std::optional<int> run() {
    constexpr double tail_s = 0.1;
    constexpr double chiefs_answer_s = 5;
    while (true) {
      const bool is_behind = show_output();
      for (const Json& order : chief_.take()) {
        if (order.contains("end")) return end(order.at("end"), order.at("why"));
        if (order.contains("moved")) {
          known_.learn(order.at("moved"));
          end(EXIT_FAILURE, "another task leads the job");
          return std::nullopt;
        }
        obey(order);
      }
      if (chief_.ended()) return outlast_chief();
      if (stop_signal() != 0 && !has_started_) throw Error(stopped_by_signal());
      pass_on_signals();
      if (urged_at_ && seconds_since(*urged_at_) > chiefs_answer_s)
        return end(EXIT_FAILURE, "error: the chief does not answer");
      std::vector<int> watched{chief_.descriptor()};
      for (auto login = logins_.begin(); login != logins_.end();) {
        Child& child = login->second;
        watched.insert(watched.end(), {child.descriptor(), child.output.descriptor(), child.errors.descriptor()});
        login = report(login->first, child) ? std::next(login) : logins_.erase(login);
      }
      reap_orphans();
      wait_readable(watched, is_behind ? 0 : tail_s);
    }
  }

 private:
  std::optional<int> outlast_chief() {
    const std::string news =
        known_.chief_has_left ? "the chief has left" : "the chief has gone: it was killed, or is cut off";
    if (!known_.outlasts_chief()) return end(EXIT_FAILURE, "error: " + news);
    end(EXIT_FAILURE, news);
    return std::nullopt;
  }

  void obey(const Json& order) {
    if (order.contains("succession")) known_ = order.at("succession");
    if (order.contains("say")) log_.say(order.value("say", ""));
    for (const std::string& name : order.value("logs", Words())) follow_log(name);
    if (order.contains("run")) {
      has_started_ = true;
      logins_.try_emplace(order.at("id").get<int>(), Words{"/bin/sh", "-c", order.at("run")}, environment_);
    }
    const auto login = logins_.find(order.value("id", 0));
    if (login == logins_.end()) return;
    Child& child = login->second;
    write_all(child.input.get(), order.value("in", ""));
    if (order.contains("eof") || order.contains("hangup")) child.input = {};
    if (order.contains("hangup")) child.signal(SIGTERM);
  }

  void follow_log(const std::string& name) {
    if (ranks_logs_.contains(name)) return;
    const std::string path = log_folder_ + '/' + name;
    open_log(log_folder_, name);
    log_.say("this task's log is " + shell_quote(path));
    ranks_logs_[name] = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC), "cannot read " + name);
  }

  /// Returns whether it still runs.
  bool report(int id, Child& child) {
    const std::optional<Exit> exit = child.exit();
    const std::string out = child.output.take();
    const std::string err = child.errors.take();
    if (!out.empty() || !err.empty()) chief_.send({{"id", id}, {"out", out}, {"err", err}});
    if (exit) chief_.send({{"id", id}, {"exit", exit->code()}});
    return !exit;
  }

  void pass_on_signals() {
    if (stop_signal() != 0 && !std::exchange(has_told_of_signal_, true)) {
      const bool leaves = stop_signal() == SIGTERM && known_.term > 0;
      log_.say(signal_name(stop_signal()) + (leaves ? ": asking to leave the job" : ": asking the job to stop"));
      chief_.send({{"signal", stop_signal()}});
    }
    if (is_stop_urgent() && !urged_at_) {
      urged_at_ = Clock::now();
      chief_.send({{"urgent", true}});
    }
  }

  /// Returns whether there may be more.
  [[nodiscard]] bool show_output() const {
    std::array<char, 65536> chunk;
    bool is_behind = false;
    for (const auto& [name, file] : ranks_logs_) {
      const ssize_t size = read(file.get(), chunk.data(), chunk.size());
      if (size > 0) write_until_stopped(STDOUT_FILENO, {chunk.data(), static_cast<std::size_t>(size)});
      is_behind |= size == std::ssize(chunk);
    }
    return is_behind;
  }

  int end(int status, const std::string& why) {
    constexpr double keepers_s = 2;  // For the keeper, which ends the rank.
    end_descendants(keepers_s);
    while (show_output()) {
    }
    if (!why.empty()) log_.say(why);
    return status;
  }

  TlsConnection chief_;
  Environment environment_;
  Succession& known_;
  const RunLog& log_;
  JobFolder temporary_;
  std::string log_folder_;
  std::map<std::string, Descriptor> ranks_logs_;
  std::map<int, Child> logins_;
  bool has_started_ = false;
  bool has_told_of_signal_ = false;
  std::optional<Clock::time_point> urged_at_;
};

}  // namespace

std::optional<int> serve_chief(const JobSpec& job, TlsConnection chief, const Environment& environment,
                               Succession& known, const RunLog& log) {
  return LoginServer(job, std::move(chief), environment, known, log).run();
}

void become_evaluator(const JobSpec& job) {
  const Workload& workload = job.workload;
  const Words argv = workload.quoted ? shell_argv(workload.command.front(), {original::lone_flag}) : workload.command;
  Environment environment = process_environment();
  environment[variable_of("distributed")] = "False";
  environment["PATH"] = workload.path_here();
  environment.erase(token_variable);
  exec_program(argv, environment);
}

int run_login(const Words& arguments) {
  constexpr int failed = 255;  // As ssh.
  if (arguments.size() < 3) throw Error("@login needs a port, a host and a command");
  catch_stop_signals();
  Descriptor socket = connect_to("127.0.0.1", static_cast<int>(to_integer(arguments[0]).value_or(0)));
  if (!socket) throw_errno("cannot reach the chief's psd_run");
  TlsConnection chief(std::move(socket), value_of(process_environment(), token_variable), rendezvous_purpose,
                      /*is_caller=*/true);
  chief.send({{"host", arguments[1]}, {"run", join(std::span(arguments).subspan(2), " ")}});
  Reader input{Descriptor(STDIN_FILENO)};
  while (!chief.ended() && stop_signal() == 0) {
    wait_readable(std::array{chief.descriptor(), input.descriptor(), stop_descriptor()}, 3600);
    if (!input.ended()) {
      if (const std::string text = input.take(); !text.empty()) chief.send({{"in", text}});
      if (input.ended()) chief.send({{"eof", true}});
    }
    for (const Json& news : chief.take()) {
      write_all(STDOUT_FILENO, news.value("out", ""));
      write_all(STDERR_FILENO, news.value("err", ""));
      if (news.contains("exit")) return news.at("exit");
    }
  }
  write_all(STDERR_FILENO, "the task has gone\n");
  return failed;
}

}  // namespace poseidon::launcher

// ps_master: keeps a job's table of nodes from the reports that psd_run passes on, and answers over HTTP.
// Its setup and the reports come over its standard input. It ends with that, or when psd_run is out of reach for long.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "launcher/master/http.h"
#include "launcher/master/node_table.h"
#include "launcher/os/logs.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {
namespace {

constexpr std::string_view usage =
    "ps_master keeps the table of a job's nodes. psd_run starts it, and `psd_run --status` asks it.\n";
constexpr double shortest_patience_s = 10;
/// After an outage, TCP may stay silent for as long again.
constexpr double timeouts_of_patience = 2;

/// At a free port, if the wanted one is taken.
Listener listen_at(const Endpoint& wanted) try { return Listener(wanted.host, wanted.port); } catch (const Error&) {
  return Listener(wanted.host);
}

/// launcher/supervise/status_server.cc writes all that it hears.
class Master {
 public:
  explicit Master(const Json& setup)
      : own_(setup.at("address")),
        listener_(listen_at(own_)),
        patience_s_(std::max(timeouts_of_patience * setup.at("timeout_s").get<double>(), shortest_patience_s)) {
    own_.port = listener_.port();
    write_all(STDOUT_FILENO, to_line({{"port", own_.port}}));
  }

  void serve(const HttpTokens& tokens, Reader& launcher) {
    serve_http(listener_, {tokens, [this](std::string_view path) { return answer(path); }}, launcher.descriptor(),
               [&] { return hear(launcher); });
    end_log();
  }

 private:
  [[nodiscard]] HttpResponse answer(std::string_view path) const {
    const std::vector<NodeStatus> nodes = table_.status(now_s());
    if (path == "/") return {200, status_table(nodes, membership_)};
    if (path == "/status") return {200, status_json(nodes, membership_), "application/json"};
    if (path == "/metrics") return {200, status_metrics(nodes, membership_), "text/plain; version=0.0.4"};
    return {404, "there are /, /status and /metrics\n"};
  }

  /// Returns whether psd_run is still there.
  bool hear(Reader& launcher) {
    for (const std::string& line : launcher.take_lines()) {
      const Json message = from_line(line);  // It is empty if psd_run has ended in mid-line.
      heard_s_ = now_s();
      if (message.contains("attempt")) begin_attempt(message.at("attempt"));
      if (message.contains("membership")) membership_ = message.at("membership");
      if (message.contains("report")) note(message.at("report"));
    }
    if (launcher.ended() || stop_signal() != 0) return false;
    if (now_s() - heard_s_ < patience_s_ || launchers_port_.port == 0) return true;
    heard_s_ = now_s();
    // A psd_run that is only suspended still has its port open.
    return static_cast<bool>(connect_to(launchers_port_.host, launchers_port_.port, /*patience_s=*/2));
  }

  void begin_attempt(const Json& attempt) {
    end_log();
    log_ = open_log(attempt.at("logs"), "master.log");
    const int workers = attempt.at("workers");
    const int servers = attempt.at("servers");
    table_ = NodeTable(workers, servers);
    launchers_port_ = attempt.at("launcher");
    write_dated(log_, fmt::format("listening at {}, for {} and {}", own_.address(), count_of(workers, "worker"),
                                  count_of(servers, "server")));
  }

  void note(const NodeReport& report) {
    if (!table_.note(report, heard_s_)) return;
    write_dated(log_, fmt::format("{} {} on {}: {}", name_of(report.role), report.index, report.host, report.state));
  }

  void end_log() const {
    if (log_) write_dated(log_, "ending, with this table:\n" + status_table(table_.status(now_s()), membership_));
  }

  [[nodiscard]] double now_s() const { return seconds_since(start_); }

  Endpoint own_;
  Listener listener_;
  double patience_s_;
  Clock::time_point start_ = Clock::now();
  double heard_s_ = 0;
  Descriptor log_;
  NodeTable table_{0, 0};
  Membership membership_;
  Endpoint launchers_port_;
};

}  // namespace
}  // namespace poseidon::launcher

int main(int argc, char** argv) try {
  using namespace poseidon::launcher;
  if (argc > 1) {
    const std::string_view word = argv[1];
    fmt::print("{}", word == "--version" ? "ps_master " POSEIDON_VERSION "\n" : usage);
    return word == "--version" || word == "--help" || word == "-h" ? EXIT_SUCCESS : EXIT_FAILURE;
  }
  Reader launcher{Descriptor(STDIN_FILENO)};
  const Json setup = isatty(STDIN_FILENO) != 0 ? Json() : await_message(launcher, shortest_patience_s);
  if (setup.empty()) {
    write_all(STDERR_FILENO, usage);
    return EXIT_FAILURE;
  }
  catch_stop_signals();
  allow_many_descriptors();
  Master(setup).serve(setup.at("tokens"), launcher);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  fmt::print(stderr, "ps_master: error: {}\n", error.what());
  return EXIT_FAILURE;
}

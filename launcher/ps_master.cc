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

HttpResponse answer(std::string_view path, const std::vector<NodeStatus>& nodes) {
  if (path == "/") return {200, status_table(nodes)};
  if (path == "/status") return {200, status_json(nodes), "application/json"};
  if (path == "/metrics") return {200, status_metrics(nodes), "text/plain; version=0.0.4"};
  return {404, "there are /, /status and /metrics\n"};
}

/// launcher/supervise/attempts.cc writes the `setup`.
void serve(const Json& setup, Reader& launcher) {
  const Descriptor log = open_log(setup.at("logs"), "master.log");
  const int workers = setup.at("workers");
  const int servers = setup.at("servers");
  NodeTable table(workers, servers);
  const auto now_s = [start = Clock::now()] { return seconds_since(start); };
  Endpoint own = setup.at("address");
  const Listener listener = listen_at(own);
  own.port = listener.port();
  write_dated(log, fmt::format("listening at {}, for {} and {}", own.address(), count_of(workers, "worker"),
                               count_of(servers, "server")));
  write_all(STDOUT_FILENO, to_line({{"port", own.port}}));

  const double patience_s = std::max(timeouts_of_patience * setup.at("timeout_s").get<double>(), shortest_patience_s);
  const Endpoint launchers_port = setup.at("launcher");
  double heard_s = 0;
  const auto hear_launcher = [&] {
    for (const std::string& line : launcher.take_lines()) {
      if (from_line(line).empty()) continue;  // psd_run has ended in mid-line.
      const NodeReport report = from_line(line);
      if (!table.note(report, heard_s = now_s())) continue;
      write_dated(log, fmt::format("{} {} on {}: {}", name_of(report.role), report.index, report.host, report.state));
    }
    if (launcher.ended() || stop_signal() != 0) return false;
    if (now_s() - heard_s < patience_s) return true;
    heard_s = now_s();
    // A psd_run that is only suspended still has its port open.
    return static_cast<bool>(connect_to(launchers_port.host, launchers_port.port, /*patience_s=*/2));
  };
  const auto answer_now = [&](std::string_view path) { return answer(path, table.status(now_s())); };
  serve_http(listener, {setup.at("tokens"), answer_now}, launcher.descriptor(), hear_launcher);
  write_dated(log, "ending, with this table:\n" + status_table(table.status(now_s())));
}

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
  serve(setup, launcher);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  fmt::print(stderr, "ps_master: error: {}\n", error.what());
  return EXIT_FAILURE;
}

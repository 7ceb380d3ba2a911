// ps_master: keeps a job's table of nodes from the keepers' reports, and answers questions about it over HTTP.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "core/base/clock.h"
#include "launcher/master/http.h"
#include "launcher/master/status_format.h"
#include "launcher/net/line_server.h"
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

class Master {
 public:
  explicit Master(const Fields& order)
      : log_(open_log(order.text("logs"), "master.log")),
        table_(static_cast<int>(order.number("workers")), static_cast<int>(order.number("servers"))),
        reports_(Endpoint::parse(order.text("address")).host, order.text("key"), reports_purpose),
        patience_s_(
            std::max(timeouts_of_patience * static_cast<double>(order.number("timeout")), shortest_patience_s)) {
    Endpoint endpoint = Endpoint::parse(order.text("address"));
    endpoint.port = start_http_server(endpoint, {order.all("reader"), order.text("token")},
                                      [this](const HttpRequest& request) { return answer(request); });
    write_dated(log_,
                fmt::format("listening at {}, for {} and {}", endpoint.address(),
                            count_of(order.number("workers"), "worker"), count_of(order.number("servers"), "server")));
    write_all(
        STDOUT_FILENO,
        Fields{{"port", std::to_string(endpoint.port)}, {"reports_port", std::to_string(reports_.port())}}.line());
  }

  /// The server's threads cannot be joined while a client holds them, so this ends the process.
  [[noreturn]] void serve(Reader& launcher) {
    while (!launcher.ended() && stop_signal() == 0 && seconds_since(start_) - heard_s_ < patience_s_) {
      wait_readable(std::array{launcher.descriptor(), reports_.descriptor(), stop_descriptor()}, 1);
      take_reports();
      if (!launcher.take().empty()) heard_s_ = seconds_since(start_);
    }
    const std::lock_guard lock(mutex_);
    write_dated(log_, "ending, with this table:\n" + status_table(table_.status(seconds_since(start_))));
    std::_Exit(EXIT_SUCCESS);
  }

 private:
  void take_reports() {
    reports_.serve([&](int /*number*/, const TlsLine& /*line*/, const std::vector<Fields>& heard) {
      const std::lock_guard lock(mutex_);
      for (const Fields& fields : heard) {
        const NodeReport report = NodeReport::from(fields);
        if (!table_.note(report, heard_s_ = seconds_since(start_))) continue;
        write_dated(log_,
                    fmt::format("{} {} on {}: {}", name_of(report.role), report.index, report.host, report.state));
      }
    });
  }

  HttpResponse answer(const HttpRequest& request) {
    const std::lock_guard lock(mutex_);
    const double now_s = seconds_since(start_);
    if (request.method != "GET") return {405, "the method must be GET\n"};
    if (request.path == "/") return {200, status_table(table_.status(now_s))};
    if (request.path == "/status") return {200, status_json(table_.status(now_s)), "application/json"};
    if (request.path == "/metrics") return {200, status_metrics(table_.status(now_s)), "text/plain; version=0.0.4"};
    return {404, "there are /, /status and /metrics\n"};
  }

  Descriptor log_;
  std::mutex mutex_;
  NodeTable table_;
  LineServer reports_;
  double patience_s_;
  Clock::time_point start_ = Clock::now();
  double heard_s_ = 0;
};

int run_master() {
  Reader launcher{Descriptor(STDIN_FILENO)};
  Words lines;
  while (lines.empty() && isatty(STDIN_FILENO) == 0 && !launcher.ended() &&
         wait_readable(STDIN_FILENO, shortest_patience_s)) {
    lines = launcher.take_lines();
  }
  const Fields order = lines.empty() ? Fields() : Fields::from_line(lines.front());
  if (order.text("token").empty()) {
    write_all(STDERR_FILENO, usage);
    return EXIT_FAILURE;
  }
  catch_stop_signals();
  Master(order).serve(launcher);
}

}  // namespace
}  // namespace poseidon::launcher

int main(int argc, char** argv) {
  using namespace poseidon::launcher;
  if (argc > 1) {
    const std::string_view word = argv[1];
    fmt::print("{}", word == "--version" ? "ps_master " POSEIDON_VERSION "\n" : usage);
    return word == "--version" || word == "--help" || word == "-h" ? EXIT_SUCCESS : EXIT_FAILURE;
  }
  try {
    return run_master();
  } catch (const std::exception& error) {
    fmt::print(stderr, "ps_master: error: {}\n", error.what());
    return EXIT_FAILURE;
  }
}

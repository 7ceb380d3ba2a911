#include "launcher/rank/reporter.h"

#include "core/base/clock.h"
#include "launcher/master/node_table.h"
#include "launcher/net/network.h"
#include "launcher/net/tls_connection.h"

namespace poseidon::launcher {
namespace {

std::string describe(SessionState state, Role role) {
  switch (state) {
    case SessionState::none:
      return "starting";
    case SessionState::opening:
      return "joining";
    case SessionState::open:
      return role == Role::worker ? "training" : "serving";
    case SessionState::closing:
    case SessionState::closed:
      return "finished";
    case SessionState::failed:
      break;
  }
  return "failed";
}

std::int64_t in_ms(std::chrono::nanoseconds time) {
  return std::chrono::floor<std::chrono::milliseconds>(time).count();
}

/// Calls again if the line has ended. Returns whether the master can be told something now.
bool reach_master(std::optional<TlsLine>& line, const Endpoint& master, const std::string& token) {
  constexpr int patience_s = 1;
  if (line) line->take();
  if (!line || line->ended()) {
    Descriptor socket = connect_to(master.host, master.port, patience_s);
    if (!socket) return false;
    line.emplace(std::move(socket), token, reports_purpose, /*is_caller=*/true);
  }
  while (!line->is_trusted() && !line->ended() && wait_readable(line->descriptor(), patience_s)) line->take();
  return line->is_trusted() && line->flush();
}

}  // namespace

Reporter::Reporter(const Endpoint& master, std::string token, const Node& node, std::string ip, const StatusPage& page)
    : thread_([master, token = std::move(token), &page, over = over_.get_future(),
               report = NodeReport{node.role, node.index, own_hostname(), std::move(ip)}]() mutable {
        std::optional<TlsLine> line;
        const auto send = [&](std::string state) {
          if (!reach_master(line, master, token)) return false;
          report.state = std::move(state);
          report.step = static_cast<std::int64_t>(page.step());
          report.waited_ms = in_ms(page.waited());
          report.clock_ms = in_ms(Clock::now().time_since_epoch());
          line->post(report.fields());
          return line->flush();
        };
        bool is_reached = false;
        do {
          is_reached = send(describe(page.state, report.role));
        } while (over.wait_for(std::chrono::seconds(1)) != std::future_status::ready);
        if (is_reached) send("exited");
      }) {}

}  // namespace poseidon::launcher

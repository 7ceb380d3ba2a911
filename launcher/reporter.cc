#include "launcher/reporter.h"

#include "core/clock.h"
#include "launcher/http.h"
#include "launcher/network.h"
#include "launcher/node_table.h"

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

}  // namespace

Reporter::Reporter(const std::string& master_address, std::string token, const Node& node, std::string ip,
                   const StatusPage& page)
    : thread_([master = Endpoint::parse(master_address), token = std::move(token), &page, over = over_.get_future(),
               report = NodeReport{node.role, node.index, own_hostname(), std::move(ip)}]() mutable {
        const auto send = [&](std::string state) {
          report.state = std::move(state);
          report.step = static_cast<std::int64_t>(page.step());
          report.waited_ms = in_ms(page.waited());
          report.clock_ms = in_ms(Clock::now().time_since_epoch());
          return ask_master(master, token, {"POST", "/report", report.fields()}, /*patience_s=*/1).status != 0;
        };
        bool answered = false;
        do {
          answered = send(describe(page.state, report.role));
        } while (over.wait_for(std::chrono::seconds(1)) != std::future_status::ready);
        if (answered) send("exited");
      }) {}

}  // namespace poseidon::launcher

#include "launcher/rank/events.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "core/base/clock.h"
#include "core/keeper/connections.h"
#include "launcher/os/token.h"

namespace poseidon::launcher {
namespace {

constexpr const char* events_purpose = "events";

std::string voucher_of(const std::string& secret, std::int64_t rank) {
  return derive_secret(secret, "rank " + std::to_string(rank));
}

TlsLine open_line(const Endpoint& launcher, const std::string& token, int rank, const std::string& secret,
                  const char* kind) {
  Descriptor socket = connect_to(launcher.host, launcher.port);
  if (!socket) throw_errno("cannot reach psd_run at " + launcher.address());
  TlsLine line(std::move(socket), token, events_purpose, /*is_caller=*/true);
  line.post({{"rank", std::to_string(rank)}, {"secret", secret}, {"line", kind}});
  return line;
}

}  // namespace

EventSender::EventSender(const Endpoint& launcher, const std::string& token, int rank, double timeout_s,
                         const StatusPage& page, int stop)
    : secret_(job_token("")),
      lifeline_(open_line(launcher, token, rank, secret_, "life")),
      line_(open_line(launcher, token, rank, secret_, "events")),
      page_(page),
      stop_(stop) {
  write_all(STDOUT_FILENO, Fields{{"voucher", voucher_of(secret_, rank)}}.line());
  keep_alive(lifeline(), timeout_s);
  shorten_retries(line_.descriptor(), timeout_s);
  while (early_orders_.empty() || !lifeline_.is_trusted()) {
    wait_readable(std::array{orders(), lifeline(), stop_}, timeout_s);
    for (Fields& fields : line_.take()) early_orders_.push_back(std::move(fields));
    const bool is_lost = is_cut_off() || line_.ended() || (lifeline_.ended() && !lifeline_.is_trusted());
    if (is_lost || wait_readable(stop_, 0)) throw Error("psd_run has not let this rank in at " + launcher.address());
  }
  briefing_ = std::move(early_orders_.front());
  early_orders_.erase(early_orders_.begin());
}

void EventSender::send(const char* event, Fields details) {
  constexpr int last_chance_ms = 200;
  if (has_given_up_) return;
  if (page_.heeds_stop) details.add("heeds", "1");
  line_.post(details.add("event", event).add("state", std::to_string(static_cast<int>(page_.state.load()))));
  while (!has_given_up_ && !line_.flush()) {
    std::array<pollfd, 3> polled{{{line_.descriptor(), POLLOUT, 0}, {lifeline(), POLLIN, 0}, {stop_, POLLIN, 0}}};
    if (!lifeline_.ended() && poll(polled.data(), polled.size(), -1) < 0) continue;
    has_given_up_ = poll(polled.data(), 1, last_chance_ms) == 0;
  }
}

void EventSender::finish(double patience_s) {
  if (has_given_up_) return;
  shutdown(line_.descriptor(), SHUT_WR);
  for (const auto start = Clock::now(); !line_.ended() && seconds_since(start) < patience_s; line_.take()) {
    if (is_dismissed() || is_cut_off()) return;
    wait_readable(std::array{orders(), lifeline(), stop_}, patience_s);
  }
}

std::vector<Fields> EventSender::take_orders() {
  return early_orders_.empty() ? line_.take() : std::exchange(early_orders_, {});
}

bool EventSender::is_dismissed() { return (!is_cut_off() && lifeline_.ended()) || wait_readable(stop_, 0); }

bool EventSender::is_cut_off() {
  lifeline_.take();
  return lifeline_.broke();
}

EventReceiver::EventReceiver(const std::string& ip, std::string token, double timeout_s, Brief brief)
    : server_(ip, std::move(token), events_purpose), timeout_s_(timeout_s), brief_(std::move(brief)) {}

void EventReceiver::greet(int number, TlsLine& line, const Fields& hello) {
  const std::int64_t rank = hello.number("rank");
  const Caller caller{std::to_string(rank), voucher_of(hello.text("secret"), rank), hello.text("line") == "life"};
  callers_[number] = caller;
  if (line.ended()) return;
  (caller.is_lifeline ? keep_alive : shorten_retries)(number, timeout_s_);
  if (caller.is_lifeline && has_dismissed_) shutdown(number, SHUT_WR);
  brief(number, caller);
}

void EventReceiver::vouch(const std::string& voucher) {
  if (!vouchers_.insert(voucher).second) return;
  for (const auto& [number, caller] : callers_) {
    if (caller.voucher == voucher) brief(number, caller);
  }
}

void EventReceiver::brief(int number, const Caller& caller) {
  if (caller.is_lifeline || !vouchers_.contains(caller.voucher)) return;
  server_.send(number, brief_(std::stoul(caller.rank)));
  for (const Fields& order : orders_) server_.send(number, order);
}

void EventReceiver::order(const Fields& fields) {
  orders_.push_back(fields);
  for (const auto& [number, caller] : callers_) {
    if (!caller.is_lifeline && vouchers_.contains(caller.voucher)) server_.send(number, fields);
  }
}

void EventReceiver::dismiss() {
  has_dismissed_ = true;
  for (const auto& [number, caller] : callers_) {
    if (caller.is_lifeline) shutdown(number, SHUT_WR);
  }
}

std::vector<Fields> EventReceiver::take() {
  std::vector<Fields> events;
  server_.serve([&](int number, TlsLine& line, std::vector<Fields> heard) {
    if (!callers_.contains(number) && !heard.empty()) {
      greet(number, line, heard.front());
      heard.erase(heard.begin());
    }
    if (!callers_.contains(number)) return;
    const auto [rank, voucher, is_lifeline] = callers_.at(number);
    if (line.ended()) callers_.erase(number);
    if (!vouchers_.contains(voucher)) return;
    for (Fields& fields : heard) events.push_back(std::move(fields.add("rank", rank)));
    if (!line.ended()) return;
    if (is_lifeline == line.broke()) events.push_back({{"event", is_lifeline ? "lost" : "closed"}, {"rank", rank}});
  });
  return events;
}

}  // namespace poseidon::launcher

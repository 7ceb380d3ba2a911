#include "launcher/rank/events.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "core/base/clock.h"
#include "core/keeper/connections.h"
#include "launcher/os/token.h"

namespace poseidon::launcher {
namespace {

constexpr const char* events_purpose = "events";

std::string voucher_of(const Json& identity) { return derive_secret(to_line(identity), "voucher"); }

TlsConnection call_launcher(const Endpoint& launcher, const std::string& token, const Json& hello) {
  Descriptor socket = connect_to(launcher.host, launcher.port);
  if (!socket) throw_errno("cannot reach psd_run at " + launcher.address());
  TlsConnection connection(std::move(socket), token, events_purpose, /*is_caller=*/true);
  connection.post(hello);
  return connection;
}

}  // namespace

EventSender::EventSender(const Endpoint& launcher, const std::string& token, int rank, double timeout_s,
                         const StatusPage& page, int stop)
    : identity_({{"rank", rank}, {"secret", job_token("")}}),
      lifeline_(call_launcher(launcher, token, {{"identity", identity_}, {"lifeline", true}})),
      events_(call_launcher(launcher, token, {{"identity", identity_}})),
      page_(page),
      stop_(stop) {
  write_all(STDOUT_FILENO, to_line({{"voucher", voucher_of(identity_)}}));
  keep_alive(lifeline(), timeout_s);
  shorten_retries(events_.descriptor(), timeout_s);
  Json spec;
  while (spec.empty() || !lifeline_.is_trusted()) {
    wait_readable(std::array{orders(), lifeline(), stop_}, timeout_s);
    if (spec.empty()) spec = events_.take_first();
    const bool is_lost = is_cut_off() || events_.ended() || (lifeline_.ended() && !lifeline_.is_trusted());
    if (is_lost || wait_readable(stop_, 0)) throw Error("psd_run has not let this rank in at " + launcher.address());
  }
  spec_ = spec;
}

void EventSender::send(const char* event, Json details) {
  constexpr int last_chance_ms = 200;
  if (has_given_up_) return;
  details.update({{"event", event}, {"state", page_.state.load()}, {"heeds", page_.heeds_stop.load()}});
  events_.post(details);
  while (!has_given_up_ && !events_.flush()) {
    std::array<pollfd, 3> polled{{{events_.descriptor(), POLLOUT, 0}, {lifeline(), POLLIN, 0}, {stop_, POLLIN, 0}}};
    if (!lifeline_.ended() && poll(polled.data(), polled.size(), -1) < 0) continue;
    has_given_up_ = poll(polled.data(), 1, last_chance_ms) == 0;
  }
}

bool EventSender::has_room() const {
  pollfd polled{events_.descriptor(), POLLOUT, 0};
  return poll(&polled, 1, 0) > 0;
}

void EventSender::finish(double patience_s) {
  if (has_given_up_) return;
  shutdown(events_.descriptor(), SHUT_WR);
  for (const auto start = Clock::now(); !events_.ended() && seconds_since(start) < patience_s; events_.take()) {
    if (is_dismissed() || is_cut_off()) return;
    wait_readable(std::array{orders(), lifeline(), stop_}, patience_s);
  }
}

bool EventSender::is_dismissed() { return (!is_cut_off() && lifeline_.ended()) || wait_readable(stop_, 0); }

bool EventSender::is_cut_off() {
  lifeline_.take();
  return lifeline_.broke();
}

EventReceiver::EventReceiver(const JobSpec& job, std::string token)
    : job_(job),
      token_(std::move(token)),
      listener_(job.launcher.host),
      poller_(epoll_create1(EPOLL_CLOEXEC), "cannot watch connections") {
  watch(EPOLL_CTL_ADD, listener_.descriptor(), false);
}

void EventReceiver::watch(int operation, int socket, bool has_unsent) const {
  epoll_event event{has_unsent ? EPOLLIN | EPOLLOUT : EPOLLIN, {.fd = socket}};
  if (epoll_ctl(poller_.get(), operation, socket, &event) != 0) throw_errno("cannot watch a connection");
}

void EventReceiver::accept_caller() {
  // This comes after mpirun's start, so the ranks do not inherit the higher limit.
  allow_many_descriptors();
  Descriptor socket = listener_.accept();
  if (!socket && errno == EMFILE) {
    if (std::erase_if(callers_, [](const auto& entry) { return !entry.second.connection.is_trusted(); }) > 0) return;
    throw_errno("each rank takes two connections; raise `ulimit -Hn`");
  }
  if (!socket) return;
  const int number = socket.get();
  callers_.emplace(number, Caller{TlsConnection(std::move(socket), token_, events_purpose, /*is_caller=*/false)});
  watch(EPOLL_CTL_ADD, number, false);
}

void EventReceiver::greet(Caller& caller, const Json& hello) {
  caller.identity = hello.value("identity", Json::object());
  caller.voucher = voucher_of(caller.identity);
  caller.is_lifeline = hello.contains("lifeline");
  if (caller.connection.ended()) return;
  const int socket = caller.connection.descriptor();
  (caller.is_lifeline ? keep_alive : shorten_retries)(socket, job_.config.timeout_s);
  if (caller.is_lifeline && has_dismissed_) shutdown(socket, SHUT_WR);
  welcome(caller);
}

void EventReceiver::vouch(const std::string& voucher) {
  if (voucher.empty() || !vouchers_.insert(voucher).second) return;
  for (auto& [socket, caller] : callers_) {
    if (caller.voucher == voucher) welcome(caller);
  }
}

void EventReceiver::welcome(Caller& caller) {
  if (caller.is_lifeline || !vouchers_.contains(caller.voucher)) return;
  send(caller, rank_spec(job_, caller.identity.at("rank")));
  for (const Json& message : orders_) send(caller, message);
}

void EventReceiver::send(Caller& caller, const Json& message) {
  caller.connection.post(message);
  if (!caller.connection.flush()) watch(EPOLL_CTL_MOD, caller.connection.descriptor(), true);
}

void EventReceiver::order(const Json& message) {
  orders_.push_back(message);
  for (auto& [socket, caller] : callers_) {
    if (!caller.is_lifeline && vouchers_.contains(caller.voucher)) send(caller, message);
  }
}

void EventReceiver::order_one(int rank, const Json& message) {
  for (auto& [socket, caller] : callers_) {
    if (!caller.is_lifeline && vouchers_.contains(caller.voucher) && caller.identity.at("rank") == rank)
      send(caller, message);
  }
}

void EventReceiver::dismiss() {
  has_dismissed_ = true;
  for (const auto& [socket, caller] : callers_) {
    if (caller.is_lifeline) shutdown(socket, SHUT_WR);
  }
}

void EventReceiver::hear(Caller& caller, std::vector<Json>& events) {
  std::vector<Json> heard = caller.connection.take();
  if (caller.voucher.empty() && !heard.empty()) {
    greet(caller, heard.front());
    heard.erase(heard.begin());
  }
  if (!vouchers_.contains(caller.voucher)) return;
  if (caller.connection.ended() && caller.is_lifeline == caller.connection.broke()) {
    heard.push_back({{"event", caller.is_lifeline ? "lost" : "closed"}});
  }
  for (Json& event : heard) events.emplace_back(std::move(event))["rank"] = caller.identity.at("rank");
}

std::vector<Json> EventReceiver::take() {
  std::array<epoll_event, 256> ready{};
  const int count = std::max(epoll_wait(poller_.get(), ready.data(), ready.size(), 0), 0);
  std::vector<Json> events;
  bool is_called = false;
  for (const epoll_event& entry : std::span(ready).first(count)) {
    const int socket = entry.data.fd;
    if (socket == listener_.descriptor()) {
      is_called = true;
      continue;
    }
    // A socket that has been closed is still watched while a child that another thread is starting has it.
    if (!callers_.contains(socket)) continue;
    Caller& caller = callers_.at(socket);
    hear(caller, events);
    if (caller.connection.ended()) {
      callers_.erase(socket);
    } else if ((entry.events & EPOLLOUT) != 0 && caller.connection.flush()) {
      watch(EPOLL_CTL_MOD, socket, false);
    }
  }
  if (is_called) accept_caller();
  return events;
}

}  // namespace poseidon::launcher

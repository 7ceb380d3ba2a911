#include "launcher/events.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "core/clock.h"
#include "core/connections.h"
#include "launcher/token.h"

namespace poseidon::launcher {
namespace {

Descriptor open_line(const Endpoint& launcher, const std::string& token, int rank, const char* kind) {
  Descriptor socket = connect_to(launcher.host, launcher.port);
  if (!socket) throw_errno("cannot reach psd_run at " + launcher.address());
  send_at_once(socket.get());
  write_all(socket.get(), Fields{{"token", token}, {"rank", std::to_string(rank)}, {"line", kind}}.line());
  return socket;
}

}  // namespace

EventSender::EventSender(const Endpoint& launcher, const std::string& token, int rank, double timeout_s,
                         const StatusPage& page, int stop)
    : lifeline_(open_line(launcher, token, rank, "life")),
      socket_(open_line(launcher, token, rank, "events")),
      orders_(Descriptor(fcntl(socket_.get(), F_DUPFD_CLOEXEC, 0), "cannot read psd_run's orders")),
      page_(page),
      stop_(stop) {
  keep_alive(lifeline(), timeout_s);
  shorten_retries(socket_.get(), timeout_s);
}

void EventSender::send(const char* event, Fields details) {
  constexpr int last_chance_ms = 200;
  if (page_.heeds_stop) details.add("heeds", "1");
  const std::string line =
      details.add("event", event).add("state", std::to_string(static_cast<int>(page_.state.load()))).line();
  for (std::string_view rest = line; socket_ && !rest.empty();) {
    std::array<pollfd, 3> polled{{{socket_.get(), POLLOUT, 0}, {lifeline(), POLLIN, 0}, {stop_, POLLIN, 0}}};
    if (!lifeline_.ended() && poll(polled.data(), polled.size(), -1) < 0) continue;
    poll(polled.data(), 1, last_chance_ms);
    const ssize_t sent = ::send(socket_.get(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) socket_ = {};
    rest.remove_prefix(std::max<ssize_t>(sent, 0));
  }
}

void EventSender::finish(double patience_s) {
  if (!socket_) return;
  shutdown(socket_.get(), SHUT_WR);
  for (const auto start = Clock::now(); !orders_.ended() && seconds_since(start) < patience_s; orders_.take()) {
    if (is_dismissed() || is_cut_off()) return;
    wait_readable(std::array{orders(), lifeline(), stop_}, patience_s);
  }
}

std::vector<Fields> EventSender::take_orders() {
  std::vector<Fields> orders;
  for (const std::string& line : orders_.take_lines()) orders.push_back(Fields::from_line(line));
  return orders;
}

bool EventSender::is_dismissed() { return (!is_cut_off() && lifeline_.ended()) || wait_readable(stop_, 0); }

bool EventSender::is_cut_off() {
  lifeline_.take();
  return lifeline_.broke();
}

EventReceiver::EventReceiver(const std::string& ip, std::string token, double timeout_s)
    : listener_(ip),
      token_(std::move(token)),
      timeout_s_(timeout_s),
      poller_(epoll_create1(EPOLL_CLOEXEC), "cannot watch connections") {
  watch(listener_.descriptor());
}

void EventReceiver::watch(int socket) const {
  epoll_event event{EPOLLIN, {.fd = socket}};
  if (epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket, &event) != 0) throw_errno("cannot watch a connection");
}

void EventReceiver::accept_line() {
  // This comes after mpirun's start, so the ranks do not inherit the higher limit.
  allow_many_descriptors();
  const int socket = accept4(listener_.descriptor(), nullptr, nullptr, SOCK_CLOEXEC);
  if (socket < 0 && errno == EMFILE) throw_errno("each rank takes two connections; raise `ulimit -Hn`");
  if (socket < 0) return;
  lines_.emplace(socket, Line{Reader(Descriptor(socket))});
  watch(socket);
}

bool EventReceiver::read_line(Line& line, std::vector<Fields>& events) const {
  for (const std::string& text : line.reader.take_lines()) {
    Fields fields = Fields::from_line(text);
    if (!line.rank.empty()) {
      events.push_back(std::move(fields.add("rank", line.rank)));
      continue;
    }
    if (!is_same_secret(fields.text("token"), token_)) return false;
    line.rank = fields.text("rank");
    line.is_lifeline = fields.text("line") == "life";
    if (line.reader.ended()) continue;
    (line.is_lifeline ? keep_alive : shorten_retries)(line.reader.descriptor(), timeout_s_);
  }
  if (line.reader.ended() && !line.rank.empty() && line.is_lifeline == line.reader.broke()) {
    events.push_back({{"event", line.is_lifeline ? "lost" : "closed"}, {"rank", line.rank}});
  }
  return !line.reader.ended();
}

void EventReceiver::order(const Fields& fields) {
  orders_ += fields.line();
  tell_keepers();
}

void EventReceiver::dismiss() {
  has_dismissed_ = true;
  tell_keepers();
}

void EventReceiver::tell_keepers() {
  for (auto& [socket, line] : lines_) {
    if (line.is_lifeline && has_dismissed_) shutdown(socket, SHUT_WR);
    if (line.is_lifeline || line.rank.empty() || line.told_bytes == orders_.size()) continue;
    const std::string_view rest = std::string_view(orders_).substr(line.told_bytes);
    line.told_bytes += std::max<ssize_t>(send(socket, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL), 0);
  }
}

std::vector<Fields> EventReceiver::take() {
  std::array<epoll_event, 256> ready{};
  const int count = std::max(epoll_wait(poller_.get(), ready.data(), ready.size(), 0), 0);
  std::vector<Fields> events;
  bool is_called = false;
  for (const epoll_event& entry : std::span(ready).first(count)) {
    const int socket = entry.data.fd;
    if (socket == listener_.descriptor()) {
      is_called = true;
    } else if (!read_line(lines_.at(socket), events)) {
      lines_.erase(socket);
    }
  }
  if (is_called) accept_line();
  if (has_dismissed_ || !orders_.empty()) tell_keepers();
  return events;
}

}  // namespace poseidon::launcher

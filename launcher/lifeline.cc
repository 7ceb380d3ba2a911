#include "launcher/lifeline.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "launcher/fields.h"
#include "launcher/token.h"

namespace poseidon::launcher {
namespace {

void keep_alive(const Descriptor& socket, double timeout_s) {
  constexpr int probe_s = 1;
  constexpr double margin_s = 3;  // Ranks that have a session open notice first, and can say more.
  const int patience_ms = static_cast<int>(std::min((timeout_s + margin_s) * 1000, double{INT_MAX}));
  const auto set = [&](int level, int name, int value) {
    if (setsockopt(socket.get(), level, name, &value, sizeof(value)) != 0) throw_errno("cannot watch a connection");
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, probe_s);
  set(IPPROTO_TCP, TCP_KEEPINTVL, probe_s);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, patience_ms);
}

}  // namespace

Descriptor hold_lifeline(const Endpoint& launcher, const std::string& token, int rank, double timeout_s) {
  Descriptor socket = connect_to(launcher.host, launcher.port);
  if (!socket) throw_errno("cannot reach psd_run at " + launcher.address());
  keep_alive(socket, timeout_s);
  write_all(socket.get(), Fields{{"token", token}, {"rank", std::to_string(rank)}}.line());
  return socket;
}

Lifelines::Lifelines(const std::string& ip, std::string token, double timeout_s)
    : listener_(ip),
      token_(std::move(token)),
      timeout_s_(timeout_s),
      poller_(epoll_create1(EPOLL_CLOEXEC), "cannot watch connections") {
  watch(listener_.descriptor());
}

void Lifelines::watch(int socket) const {
  epoll_event event{EPOLLIN, {.fd = socket}};
  epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket, &event);
}

void Lifelines::accept_line() {
  // Each rank takes a descriptor. This comes after mpirun's start, so the ranks do not inherit the higher limit.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < files.rlim_max) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  Descriptor socket(accept4(listener_.descriptor(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) {
    // Out of descriptors, the remaining lines wait in the backlog, where their keepers' ends work as well.
    if (errno == EMFILE) epoll_ctl(poller_.get(), EPOLL_CTL_DEL, listener_.descriptor(), nullptr);
    return;
  }
  keep_alive(socket, timeout_s_);
  const int number = socket.get();
  watch(number);
  lines_.emplace(number, Line{std::move(socket)});
}

std::vector<int> Lifelines::take_lost() {
  std::array<epoll_event, 256> events{};
  const int count = std::max(epoll_wait(poller_.get(), events.data(), events.size(), 0), 0);
  std::vector<int> lost;
  for (const epoll_event& event : std::span(events).first(count)) {
    const int socket = event.data.fd;
    if (socket == listener_.descriptor()) {
      accept_line();
      continue;
    }
    std::optional<int>& rank = lines_.at(socket).rank;
    std::array<char, 512> text{};
    const ssize_t size = read(socket, text.data(), text.size());
    const Fields greeting = Fields::from_line({text.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))});
    if (!rank && is_same_secret(greeting.text("token"), token_)) {
      rank = static_cast<int>(greeting.number("rank"));
      continue;
    }
    if (rank && size < 0) lost.push_back(*rank);
    lines_.erase(socket);
  }
  return lost;
}

}  // namespace poseidon::launcher

#include "launcher/net/line_server.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace poseidon::launcher {

LineServer::LineServer(const std::string& ip, std::string token, std::string purpose)
    : listener_(ip),
      token_(std::move(token)),
      purpose_(std::move(purpose)),
      poller_(epoll_create1(EPOLL_CLOEXEC), "cannot watch connections") {
  watch(EPOLL_CTL_ADD, listener_.descriptor(), false);
}

void LineServer::watch(int operation, int socket, bool has_unsent) const {
  epoll_event event{has_unsent ? EPOLLIN | EPOLLOUT : EPOLLIN, {.fd = socket}};
  if (epoll_ctl(poller_.get(), operation, socket, &event) != 0) throw_errno("cannot watch a connection");
}

void LineServer::accept_line() {
  // This comes after mpirun's start, so the ranks do not inherit the higher limit.
  allow_many_descriptors();
  Descriptor socket = listener_.accept();
  if (!socket && errno == EMFILE) {
    if (std::erase_if(lines_, [](const auto& entry) { return !entry.second.is_trusted(); }) > 0) return;
    throw_errno("each rank takes two connections; raise `ulimit -Hn`");
  }
  if (!socket) return;
  const int number = socket.get();
  lines_.try_emplace(number, std::move(socket), token_, purpose_, /*is_caller=*/false);
  watch(EPOLL_CTL_ADD, number, false);
}

void LineServer::send(int number, const Fields& fields) {
  TlsLine& line = lines_.at(number);
  line.post(fields);
  if (!line.flush()) watch(EPOLL_CTL_MOD, number, true);
}

void LineServer::serve(const Visit& visit) {
  std::array<epoll_event, 256> ready{};
  const int count = std::max(epoll_wait(poller_.get(), ready.data(), ready.size(), 0), 0);
  bool is_called = false;
  for (const epoll_event& entry : std::span(ready).first(count)) {
    const int number = entry.data.fd;
    if (number == listener_.descriptor()) {
      is_called = true;
      continue;
    }
    TlsLine& line = lines_.at(number);
    std::vector<Fields> heard = line.take();
    if (line.is_trusted()) visit(number, line, std::move(heard));
    if (line.ended()) {
      lines_.erase(number);
    } else if ((entry.events & EPOLLOUT) != 0 && line.flush()) {
      watch(EPOLL_CTL_MOD, number, false);
    }
  }
  if (is_called) accept_line();
}

}  // namespace poseidon::launcher

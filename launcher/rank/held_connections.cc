#include "launcher/rank/held_connections.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace poseidon::launcher {

HeldConnections::HeldConnections(StatusPage& page)
    : socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "cannot make the keeper's socket") {
  const int on = 1;
  sockaddr_un address{AF_UNIX, {}};
  socklen_t size = sizeof(address);
  auto* const name = reinterpret_cast<sockaddr*>(&address);
  // Given no name, the kernel makes one up.
  if (setsockopt(socket_.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)) != 0 ||
      bind(socket_.get(), name, sizeof(sa_family_t)) != 0 || getsockname(socket_.get(), name, &size) != 0) {
    throw_errno("cannot name the keeper's socket");
  }
  std::copy_n(address.sun_path, page.keepers_address.size(), page.keepers_address.begin());
}

void HeldConnections::take() {
  if (!wait_readable(socket_.get(), 0)) return;
  allow_many_descriptors();  // The command has started, and does not inherit that.
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred)) + CMSG_SPACE(sockets_per_message * sizeof(int))> control;
  msghdr message{};
  message.msg_control = control.data();
  message.msg_controllen = control.size();
  if (recvmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0) return;
  bool is_users = false;  // The credentials come first.
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr; header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_type == SCM_CREDENTIALS) {
      ucred sender{};
      std::memcpy(&sender, CMSG_DATA(header), sizeof(sender));
      is_users = sender.uid == getuid();
      continue;
    }
    std::vector<int> numbers((header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(header), numbers.size() * sizeof(int));
    for (const int number : numbers) {
      Descriptor connection(number);
      if (is_users) held_.push_back(std::move(connection));
    }
  }
}

}  // namespace poseidon::launcher

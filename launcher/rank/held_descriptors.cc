#include "launcher/rank/held_descriptors.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;

/// Empty if it has been closed.
fs::path file_behind(const fs::path& descriptor) {
  std::error_code ignored;
  return fs::read_symlink(descriptor, ignored);
}

/// A descriptor by which one of the process's descendants reads the pipe. Empty if there is none.
fs::path find_reader(const fs::path& pipe, pid_t ancestor) {
  for (const pid_t child : children_of(ancestor)) {
    std::error_code error;
    for (fs::directory_iterator entry(fmt::format("/proc/{}/fd", child), error); entry != fs::end(entry);
         entry.increment(error)) {
      // The link has the permissions with which the file was opened.
      const bool reads = (entry->symlink_status(error).permissions() & fs::perms::owner_read) != fs::perms::none;
      if (reads && file_behind(entry->path()) == pipe) return entry->path();
    }
    if (fs::path reader = find_reader(pipe, child); !reader.empty()) return reader;
  }
  return {};
}

}  // namespace

void HeldOutput::hold(const fs::path& stream) {
  const fs::path name = file_behind(stream);
  if (!name.native().starts_with("pipe:") || std::ranges::count(pipes_, name, &HeldPipe::name) > 0) return;
  const fs::path reader = find_reader(name, getpid());
  if (reader.empty()) return;
  pipes_.push_back({name, reader, Reader(Descriptor(open(stream.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)))});
}

std::string HeldOutput::take(pid_t program, bool is_stopping) {
  if (program > 0 && std::exchange(program_, program) != program) {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) hold(fmt::format("/proc/{}/fd/{}", program, stream));
  }
  std::string text;
  for (HeldPipe& pipe : pipes_) {
    if (!pipe.left_at && file_behind(pipe.reader) != pipe.name) pipe.reader = find_reader(pipe.name, getpid());
    if (!pipe.reader.empty()) continue;
    if (!pipe.left_at) pipe.left_at = Clock::now();
    if (is_stopping) {
      text += pipe.own_end.take();
    } else if (seconds_since(*pipe.left_at) > signal_spread_s) {
      pipe.own_end = {};  // As after `| head`, the program learns that nobody reads.
    }
  }
  std::erase_if(pipes_, [](const HeldPipe& pipe) { return pipe.own_end.ended(); });
  return text;
}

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

#include "launcher/rank/held_output.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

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

}  // namespace poseidon::launcher

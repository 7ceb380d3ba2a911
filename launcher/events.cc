#include "launcher/events.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/descriptor.h"

namespace poseidon::launcher {

EventSender::EventSender(int rank, const StatusPage& page) : rank_(rank), page_(page) {
  // This makes a pipe keep writes apart, so mpirun never reads half an event and puts another rank's in between.
  struct stat stream {};
  if (fstat(STDERR_FILENO, &stream) == 0 && S_ISFIFO(stream.st_mode)) fcntl(STDERR_FILENO, F_SETFL, O_DIRECT);
}

void EventSender::send(const char* event, Fields details) const {
  details.add("event", event).add("rank", std::to_string(rank_));
  details.add("state", std::to_string(static_cast<int>(page_.state.load())));
  write_all(STDERR_FILENO, details.line());
}

void EventSender::send_text(const char* event, std::string_view text) const {
  for (std::size_t first = 0; first < text.size(); first += longest_text) {
    Fields part{{"text", std::string(text.substr(first, longest_text))}};
    send(event, first == 0 ? part : part.add("continued", "yes"));
  }
}

}  // namespace poseidon::launcher

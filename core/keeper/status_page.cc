#include "core/keeper/status_page.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "core/base/log.h"

namespace poseidon {

void StatusPage::tell_of_failure(const std::string& cause) {
  if (has_failed_elsewhere_) return;
  cause.copy(cause_.data(), cause_.size() - 1);
  has_failed_elsewhere_ = true;
}

std::optional<std::string> StatusPage::failure_elsewhere() const {
  return has_failed_elsewhere_ ? std::optional<std::string>(cause_.data()) : std::nullopt;
}

void StatusPage::note_saved(const LastSaved& saved) {
  saved_run_ = saved.run;
  saved_resumes_ = saved.resumes;
  saved_folder_ = saved.folder;
  saved_step_ = saved.step;  // It is read first.
  has_failed_to_save = false;
}

void StatusPage::forbid_resize(const std::string& cause) {
  if (has_obstacle_) return;
  cause.copy(obstacle_.data(), obstacle_.size() - 1);
  has_obstacle_ = true;
}

void StatusPage::post_error(const RankError& error) {
  error_.at(error.text.copy(error_.data(), error_.size() - 1)) = '\0';
  culprit_ = error.culprit;
  has_error_ = true;
}

std::optional<RankError> StatusPage::take_error() {
  return has_error_.exchange(false) ? std::optional(RankError{error_.data(), culprit_}) : std::nullopt;
}

StatusPage* map_status_page(int file) {
  if (lseek(file, 0, SEEK_END) != sizeof(StatusPage)) return nullptr;
  void* const page = mmap(nullptr, sizeof(StatusPage), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return page == MAP_FAILED ? nullptr : static_cast<StatusPage*>(page);
}

int own_status_file() {
  static const char* const path = std::getenv(status_page_variable);
  static const int file = path != nullptr ? open(path, O_RDWR | O_CLOEXEC) : -1;
  return file;
}

StatusPage& own_status_page() {
  static StatusPage unread;
  static StatusPage* const shared = map_status_page(own_status_file());
  return shared != nullptr ? *shared : unread;
}

void log_error(const std::string& text, int culprit) {
  if (StatusPage& page = own_status_page(); page.has_keeper) page.post_error({text, culprit});
  log_line("error: " + text);
}

void become_program() {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  if (fcntl(own_status_file(), F_SETLK, &lock) == 0) own_status_page().program = getpid();
}

pid_t program_of(int file) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  return fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK ? lock.l_pid : 0;
}

}  // namespace poseidon

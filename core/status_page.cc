#include "core/status_page.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

namespace poseidon {

StatusPage* map_status_page(int file) {
  if (lseek(file, 0, SEEK_END) != sizeof(StatusPage)) return nullptr;
  void* const page = mmap(nullptr, sizeof(StatusPage), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return page == MAP_FAILED ? nullptr : static_cast<StatusPage*>(page);
}

StatusPage& own_status_page() {
  static StatusPage unread;
  static StatusPage* const shared = []() -> StatusPage* {
    const char* const path = std::getenv(status_page_variable);
    const int file = path != nullptr ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) return nullptr;
    StatusPage* const page = map_status_page(file);
    close(file);
    return page;
  }();
  return shared != nullptr ? *shared : unread;
}

}  // namespace poseidon

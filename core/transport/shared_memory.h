// Tells whether the ranks of one machine can do without TCP, and so need not listen on a port. Open MPI takes 4 MiB of
// /dev/shm for each rank, and a container may have less.
#pragma once

#include <sys/statvfs.h>

namespace poseidon {

inline bool has_shared_memory_for(int ranks) {
  constexpr double rank_bytes = 8 << 20;
  struct statvfs room {};
  return statvfs("/dev/shm", &room) == 0 && static_cast<double>(room.f_bavail * room.f_frsize) >= ranks * rank_bytes;
}

}  // namespace poseidon

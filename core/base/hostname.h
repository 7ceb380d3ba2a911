// This host's name.
#pragma once

#include <sys/utsname.h>

#include <string>

namespace poseidon {

inline std::string own_hostname() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

}  // namespace poseidon

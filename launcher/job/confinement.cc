#include "launcher/job/confinement.h"

#include <filesystem>

#include "launcher/preload/bind.h"

namespace poseidon::launcher {

void confine(Environment& environment, const std::string& networks) {
  const auto add = [&](const char* name, const std::string& entry) {
    std::string& list = environment[name];
    if (list.find(entry) == std::string::npos) list += (list.empty() ? "" : ":") + entry;
  };
  environment[networks_variable] = networks;
  const std::filesystem::path library = std::filesystem::canonical(bind_library_path());
  if (library.native().find(' ') == std::string::npos) return add("LD_PRELOAD", library);
  // LD_PRELOAD is split at spaces too.
  add("LD_PRELOAD", library.filename());
  add("LD_LIBRARY_PATH", library.parent_path());
}

}  // namespace poseidon::launcher

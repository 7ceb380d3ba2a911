// Which files of the launcher's folder are shipped.
#pragma once

#include <filesystem>
#include <string>

#include "core/settings/config.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

struct SourceFiles {
  /// The files and the links, in order. There are none if it is refused.
  Words paths;
  /// Why the folder may not be shipped, and the remedy. That matters only if some host lacks it.
  std::string refusal;
};

/// It reads no file's contents. The files that `withheld` names are left out, under whatever name the folder has them.
SourceFiles list_source_files(const std::filesystem::path& root, const Words& withheld, const Environment& environment);

/// As in "12 bytes" and "1.5 MiB".
std::string size_text(std::uintmax_t bytes);

}  // namespace poseidon::launcher

// A host's copy of the launcher's folder: looking at it, and changing it. ship_plan.h has the words.
#pragma once

#include <sys/types.h>

#include "launcher/ship/ship_plan.h"

namespace poseidon::launcher {

/// In the top folder. It holds the record, a lock, and files that are on their way.
constexpr std::string_view record_folder = ".poseidon_ship";

/// `paths` are the source's. It changes nothing, and the folder need not exist.
Survey survey_folder(const std::filesystem::path& root, const Words& paths, const Pulse& pulse);

struct Delivery {
  std::vector<Change> changes;
  mode_t mode = 0777;  ///< Of the top folder, if that has to be made.
  double lock_patience_s = 0;
  /// Puts all that the changes need copied into that empty folder. It is not called if nothing is needed.
  std::function<void(const std::filesystem::path&)> unpack;
};

/// Makes those of the changes that have not been made, as another host on this file system may have done. It throws at
/// a path that has changed since the survey. Wherever it is interrupted, each file is whole, and what is ours stays so.
void deliver(const std::filesystem::path& root, const Delivery& delivery, const Pulse& pulse);

}  // namespace poseidon::launcher

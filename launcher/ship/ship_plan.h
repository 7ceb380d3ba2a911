// Decides what must change in a host's folder. Nothing here touches a file.
//
// The *source* is what the launcher ships. A host's *record* lists the versions that psd_run has put there. What the
// host has at a path is *ours* only while it is exactly such a version, and nothing else is ever replaced or removed.
// A *conflict* is a path that would have to be.
#pragma once

#include <algorithm>
#include <set>
#include <vector>

#include "launcher/os/text.h"
#include "launcher/ship/version.h"

namespace poseidon::launcher {

struct Finding {
  Version version;
  std::vector<Version> recorded = {};  ///< There may be several after an interruption.
  bool is_writable = true;             ///< Of a folder.

  [[nodiscard]] bool is_ours() const { return std::ranges::count(recorded, version) > 0; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Finding, version, recorded, is_writable)

/// What a host has at the paths of the source and of its record, and at the folders on the way. If one of our folders
/// holds anything else, some of that is here too. The empty path is the top folder.
using Survey = std::map<std::string, Finding>;

/// If the two versions are equal, only the record is out of date.
struct Change {
  std::string path;
  Version before;
  Version after;

  [[nodiscard]] bool needs_copy() const { return after.exists() && after != before; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Change, path, before, after)

struct ShipPlan {
  /// A folder comes before its contents. None is at or below a conflict.
  std::vector<Change> changes;
  std::set<std::string> conflicts;
  /// The folders that the changes need to write in, and may not.
  std::set<std::string> unwritable;
  /// Also where only the record changes, or the top folder is to be made with nothing in it.
  bool needs_delivery = false;
};

/// `kind_on_launcher` also knows what is not shipped. A file that has come to be ignored is not gone, so it stays.
ShipPlan plan_shipping(const Tree& source, const Survey& host,
                       const std::function<Version::Kind(const std::string&)>& kind_on_launcher);

}  // namespace poseidon::launcher

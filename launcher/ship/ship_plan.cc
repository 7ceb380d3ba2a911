#include "launcher/ship/ship_plan.h"

#include <algorithm>

namespace poseidon::launcher {
namespace {

enum class Fate : std::uint8_t { stays, changes, conflicts };

/// `is_emptied` says that all which it holds is removed.
Fate fate_of(const Finding& found, const Version& wanted, bool is_emptied, bool launcher_has_it) {
  const Version& now = found.version;
  if (now == wanted) return Fate::stays;
  if (!now.exists()) return Fate::changes;
  const bool may_go = found.is_ours() && is_emptied;
  if (wanted.exists()) return may_go ? Fate::changes : now.has_content_of(wanted) ? Fate::stays : Fate::conflicts;
  if (launcher_has_it) return Fate::stays;
  if (may_go) return Fate::changes;
  // A file of ours that someone has changed may neither be removed, nor linger to be imported.
  const bool was_ours = !std::ranges::all_of(found.recorded, &Version::is_folder);
  return was_ours && !now.is_folder() ? Fate::conflicts : Fate::stays;
}

bool is_at_or_below(std::string path, const std::set<std::string>& paths) {
  while (!path.empty() && !paths.contains(path)) path = parent_of(path);
  return !path.empty();
}

}  // namespace

ShipPlan plan_shipping(const Tree& source, const Survey& host,
                       const std::function<Version::Kind(const std::string&)>& kind_on_launcher) {
  ShipPlan plan;
  std::set<std::string> occupied;
  // Backwards, a folder comes after its contents.
  for (auto entry = host.rbegin(); entry != host.rend() && !entry->first.empty(); ++entry) {
    const auto& [path, found] = *entry;
    const Version& now = found.version;
    const Version wanted = source.contains(path) ? source.at(path) : Version();
    const Fate fate = fate_of(found, wanted, !occupied.contains(path),
                              !wanted.exists() && now.exists() && kind_on_launcher(path) == now.kind);
    if (now.exists() && fate != Fate::changes) occupied.insert(parent_of(path));
    const bool is_record_stale = found.recorded.size() > (found.is_ours() ? 1U : 0U);
    if (fate == Fate::conflicts) {
      plan.conflicts.insert(path);
    } else if (fate == Fate::changes || is_record_stale) {
      plan.changes.push_back({path, now, fate == Fate::changes ? wanted : now});
    }
  }
  std::ranges::reverse(plan.changes);
  std::erase_if(plan.changes, [&](const Change& change) { return is_at_or_below(change.path, plan.conflicts); });

  plan.needs_delivery = !plan.changes.empty() || !host.at("").version.exists();
  if (plan.needs_delivery && !host.at("").is_writable) plan.unwritable.insert("");  // The record is there.
  for (const Change& change : plan.changes) {
    const std::string folder = parent_of(change.path);
    if (change.before != change.after && !host.at(folder).is_writable) plan.unwritable.insert(folder);
  }
  return plan;
}

}  // namespace poseidon::launcher

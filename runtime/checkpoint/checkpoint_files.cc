#include "runtime/checkpoint/checkpoint_files.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>

#include "core/base/hostname.h"
#include "core/base/log.h"
#include "runtime/checkpoint/folder_lock.h"

namespace poseidon {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view name_start = "step-";

/// Throws DamagedCheckpoint. A file that is there but may not be read is no damage, and throws another Error.
void read_intact(const fs::path& path, Buffer& bytes) try {
  if (!fs::exists(path)) throw DamagedCheckpoint("it is a link to a file that is not there");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::system_error(errno, std::generic_category());
  const Bytes room = bytes.resize(fs::file_size(path));
  if (!file.read(reinterpret_cast<char*>(room.data()), std::ssize(room)))
    throw DamagedCheckpoint("the disk cannot read it");
  check_intact(room);
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot read the checkpoint {}: {}", path.string(), error.code().message()));
}

}  // namespace

fs::path CheckpointFiles::path_of(std::int64_t step) const {
  return folder_ / fmt::format("{}{:09}.safetensors", name_start, step);
}

std::vector<std::int64_t> CheckpointFiles::steps() const {
  std::vector<std::int64_t> found;
  if (!fs::exists(folder_)) return found;
  for (const fs::path& path : fs::directory_iterator(folder_)) {
    const std::string name = path.filename();
    std::int64_t step = -1;
    if (name.starts_with(name_start)) std::from_chars(name.data() + name_start.size(), name.data() + name.size(), step);
    if (step >= 0 && path == path_of(step)) found.push_back(step);
  }
  std::ranges::sort(found, std::greater());
  return found;
}

Offer CheckpointFiles::newest() try {
  Offer offer;
  for (const std::int64_t step : steps()) {
    if (damaged_.contains(step)) continue;
    std::ifstream file(path_of(step), std::ios::binary);
    const std::optional<Origin> origin = read_origin(file);
    if (Buffer bytes; !origin && !read(step, bytes)) continue;
    offer = {last_step_ = step, origin.value_or(Origin())};
    break;
  }
  if (!damaged_.empty()) offer.damaged_step = *damaged_.rbegin();
  return offer;
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot read the checkpoints in {}: {}", folder(), error.code().message()));
}

bool CheckpointFiles::read(std::int64_t step, Buffer& bytes) try {
  read_intact(path_of(step), bytes);
  return true;
} catch (const DamagedCheckpoint& damage) {
  log_line(fmt::format("warning: the checkpoint {} is damaged: {}", path_of(step).string(), damage.what()));
  damaged_.insert(step);
  return false;
}

void CheckpointFiles::make_way_for(const Offer& start, std::optional<std::uint32_t> chiefs_place) try {
  const Offer found = newest();
  const bool are_copies = found.origin.place == chiefs_place;
  if (!found.has_file() || (found.origin.run == start.origin.run && !(are_copies && found.step > start.step))) return;
  const fs::path aside = folder_ / (are_copies ? "earlier-copies" : fmt::format("run-{:016x}", found.origin.run));
  if (are_copies) fs::remove_all(aside);
  fs::create_directory(aside);
  for (const std::int64_t step : steps()) fs::rename(path_of(step), aside / path_of(step).filename());
  damaged_.clear();
  if (are_copies) return;
  log_line(
      fmt::format("warning: {} had another run's checkpoints, which are now in {}", own_hostname(), aside.string()));
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot move another run's checkpoints out of {}: {}", folder(), error.code().message()));
}

void CheckpointFiles::take(std::chrono::seconds patience) try {
  if (fs::create_directories(folder_)) sync_folder(folder_ / "..");
  lock_ = lock_folder(folder_, patience);
  const AtomicFile trial(path_of(0));
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot write checkpoints in {}: {}", folder(), error.code().message()));
}

void CheckpointFiles::remove_drafts() const {
  const std::string draft_start = fmt::format("{}{}", AtomicFile::draft_prefix, name_start);
  for (const fs::path& path : fs::directory_iterator(folder_)) {
    if (path.filename().string().starts_with(draft_start)) unlink(path.c_str());
  }
}

void CheckpointFiles::remove_all_but_kept(std::int64_t new_step) const {
  std::int64_t kept = 1;
  for (const std::int64_t step : steps()) {
    const bool is_undone = step > new_step && step <= last_step_;  // The program has gone back to an earlier step.
    if (step < new_step) ++kept;
    if (is_undone || (step < new_step && kept > keep_)) unlink(path_of(step).c_str());
  }
}

void CheckpointFiles::write(std::int64_t step, const EncodedTensors& encoded) {
  write_piece(step, encoded.header, /*is_first=*/true, /*is_last=*/false);
  for (const ConstBytes values : encoded.values) write_piece(step, values, /*is_first=*/false, /*is_last=*/false);
  write_piece(step, {}, /*is_first=*/false, /*is_last=*/true);
}

void CheckpointFiles::write_piece(std::int64_t step, ConstBytes piece, bool is_first, bool is_last) try {
  if (is_first) {
    for (const std::int64_t each : std::exchange(damaged_, {}))
      fs::rename(path_of(each), path_of(each).string() + ".damaged");
    remove_drafts();
    draft_ = std::make_unique<AtomicFile>(path_of(step));
  }
  checked_call(*draft_ << text_of(piece) ? 0 : -1);
  if (!is_last) return;
  std::exchange(draft_, nullptr)->commit();
  remove_all_but_kept(step);
  last_step_ = step;
} catch (const std::system_error& error) {
  draft_.reset();
  throw SaveFailed(fmt::format("cannot save step {} in {}: {}; the earlier checkpoints are as they were", step,
                               folder(), error.code().message()));
}

}  // namespace poseidon

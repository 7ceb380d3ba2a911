#include "runtime/checkpoint/checkpoint_files.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>

#include "core/base/atomic_file.h"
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

std::int64_t CheckpointFiles::newest_step() const try {
  const std::vector<std::int64_t> found = steps();
  return found.empty() ? -1 : found.front();
} catch (const std::system_error&) {
  return -1;
}

std::optional<std::string> CheckpointFiles::read_newest(Buffer& bytes) try {
  damaged_.clear();
  for (const std::int64_t step : steps()) {
    const fs::path path = path_of(step);
    last_step_ = step;
    try {
      read_intact(path, bytes);
      return path;
    } catch (const DamagedCheckpoint& damage) {
      log_line(fmt::format("warning: the checkpoint {} is damaged: {}", path.string(), damage.what()));
      damaged_.push_back(path);
    }
  }
  if (damaged_.empty()) return std::nullopt;
  throw Error(fmt::format("every checkpoint in {} is damaged; restore one, or move them away to start anew", folder()));
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot read the checkpoints in {}: {}", folder(), error.code().message()));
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

void CheckpointFiles::write(std::int64_t step, const EncodedTensors& encoded) try {
  for (const fs::path& path : std::exchange(damaged_, {})) fs::rename(path, path.string() + ".damaged");
  remove_drafts();
  AtomicFile file(path_of(step));
  file << encoded;
  file.commit();
  remove_all_but_kept(step);
  last_step_ = step;
} catch (const std::system_error& error) {
  throw SaveFailed(fmt::format("cannot save step {} in {}: {}; the earlier checkpoints are as they were", step,
                               folder(), error.code().message()));
}

}  // namespace poseidon

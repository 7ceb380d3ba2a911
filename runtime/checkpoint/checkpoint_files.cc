#include "runtime/checkpoint/checkpoint_files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <memory>
#include <random>

#include "core/base/log.h"
#include "runtime/checkpoint/folder_lock.h"

namespace poseidon {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view name_start = "step-";
constexpr std::string_view partial_start = ".partial-checkpoint-";

using OpenFile = std::unique_ptr<std::FILE, decltype([](std::FILE* file) { static_cast<void>(std::fclose(file)); })>;

void require(bool has_worked) {
  if (!has_worked) throw std::system_error(errno, std::generic_category());
}

/// Some file systems cannot, and need not.
void sync_folder(const fs::path& folder) {
  const OpenFile stream(std::fopen(folder.c_str(), "re"));
  require(!stream || fsync(fileno(stream.get())) == 0 || errno == EINVAL);
}

/// It is gone with this object, unless it has got its real name.
class PartialFile {
 public:
  explicit PartialFile(const fs::path& folder)
      : path_(folder / fmt::format("{}{:08x}", partial_start, std::random_device()())),
        stream_(std::fopen(path_.c_str(), "wbxe")) {
    require(stream_ != nullptr);
  }
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile() { unlink(path_.c_str()); }

  void append(ConstBytes bytes) {
    require(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), stream_.get()) == bytes.size());
  }

  void publish(const fs::path& target) {
    require(std::fflush(stream_.get()) == 0 && fsync(fileno(stream_.get())) == 0);
    fs::rename(path_, target);
    sync_folder(target.parent_path());
  }

 private:
  fs::path path_;
  OpenFile stream_;
};

/// Returns what is wrong with the file, if anything. One that is there but may not be read is no damage, and throws.
std::string read_whole(const fs::path& path, Buffer& bytes) try {
  if (!fs::exists(path)) return "it is a link to a file that is not there";
  const OpenFile stream(std::fopen(path.c_str(), "rbe"));
  require(stream != nullptr);
  const Bytes room = bytes.resize(fs::file_size(path));
  const bool is_read = room.empty() || std::fread(room.data(), 1, room.size(), stream.get()) == room.size();
  return is_read ? damage_of(room) : "the disk cannot read it";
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

std::optional<std::int64_t> CheckpointFiles::newest_step() const try {
  const std::vector<std::int64_t> found = steps();
  return found.empty() ? std::nullopt : std::optional(found.front());
} catch (const std::system_error&) {
  return std::nullopt;
}

std::optional<std::string> CheckpointFiles::read_newest(Buffer& bytes) try {
  damaged_.clear();
  for (const std::int64_t step : steps()) {
    const fs::path path = path_of(step);
    const std::string damage = read_whole(path, bytes);
    last_step_ = step;
    if (damage.empty()) return path;
    log_line(fmt::format("warning: the checkpoint {} is damaged: {}", path.string(), damage));
    damaged_.push_back(path);
  }
  if (damaged_.empty()) return std::nullopt;
  throw Error(fmt::format("every checkpoint in {} is damaged; restore one, or move them away to start anew", folder()));
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot read the checkpoints in {}: {}", folder(), error.code().message()));
}

void CheckpointFiles::take(std::chrono::seconds patience) try {
  if (fs::create_directories(folder_)) sync_folder(folder_ / "..");
  lock_ = lock_folder(folder_, patience);
  const PartialFile trial(folder_);
} catch (const std::system_error& error) {
  throw Error(fmt::format("cannot write checkpoints in {}: {}", folder(), error.code().message()));
}

void CheckpointFiles::remove_partial_files() const {
  for (const fs::path& path : fs::directory_iterator(folder_)) {
    if (path.filename().string().starts_with(partial_start)) unlink(path.c_str());
  }
}

void CheckpointFiles::write(std::int64_t step, const EncodedCheckpoint& encoded) try {
  for (const fs::path& path : std::exchange(damaged_, {})) fs::rename(path, path.string() + ".damaged");
  remove_partial_files();
  PartialFile file(folder_);
  file.append(encoded.header);
  for (const ConstBytes bytes : encoded.values) file.append(bytes);
  file.publish(path_of(step));
  std::int64_t kept = 1;
  for (const std::int64_t other : steps()) {
    if (other < step ? ++kept > keep_ : other > step && other <= last_step_) unlink(path_of(other).c_str());
  }
  last_step_ = step;
} catch (const std::system_error& error) {
  throw SaveFailed(fmt::format("cannot save step {} in {}: {}; the earlier checkpoints are as they were", step,
                               folder(), error.code().message()));
}

}  // namespace poseidon

#include "launcher/ship/host_folder.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poseidon/error.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "core/base/atomic_file.h"
#include "core/base/clock.h"
#include "launcher/os/token.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;

using Record = std::map<std::string, std::vector<Version>>;

bool stays_inside(const std::string& path) {
  const Words names = split(path, '/');
  return !names.empty() && join(names, "/") == path && std::ranges::count(names, "..") == 0;
}

/// A line that has been damaged makes nothing ours.
Record read_record(const fs::path& root, const Pulse& pulse) {
  Record record;
  std::ifstream file(root / record_folder / "record");
  for (std::string line; std::getline(file, line); pulse()) {
    const Json entry = from_line(line);
    const std::string path = entry.value("path", "");
    if (stays_inside(path) && entry.contains("version")) record[path].push_back(entry.at("version"));
  }
  return record;
}

void write_record(const fs::path& root, const Record& record) {
  std::string text;
  for (const auto& [path, versions] : record) {
    for (const Version& version : versions) text += to_line({{"path", path}, {"version", version}});
  }
  const fs::path file = root / record_folder / "record";
  write_file(file, text, "cannot write " + shell_quote(file.native()));
}

bool may_write_in(fs::path folder) {
  while (access(folder.c_str(), F_OK) != 0 && errno == ENOENT) folder = folder.parent_path();
  return access((folder / ".").c_str(), W_OK | X_OK) == 0;
}

/// A file can be moved into place in one step only within its file system.
dev_t device_of(const fs::path& folder) {
  struct stat status {};
  return stat(folder.c_str(), &status) == 0 ? status.st_dev : 0;
}

void ensure_folder(const fs::path& folder, mode_t mode) {
  const std::string what = "cannot make the folder " + shell_quote(folder.native());
  if (mkdir(folder.c_str(), mode | S_IRWXU) != 0 && errno != EEXIST) throw_errno(what);
}

/// Hosts that share the folder take turns. Some file systems have no locks, and each path's own check must do there.
Descriptor lock_record(const fs::path& own, double patience_s, const Pulse& pulse) {
  const std::string what = "cannot write in " + shell_quote(own.native());
  Descriptor lock(open((own / "lock").c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666), what);
  for (const auto start = Clock::now(); flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; pulse()) {
    if (seconds_since(start) > patience_s) throw Error("another psd_run is still shipping to that folder");
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return lock;
}

/// Where files wait until all have come. It takes the place of what an interruption has left.
class Staging {
 public:
  explicit Staging(const fs::path& own) : path(own / (std::string(AtomicFile::draft_prefix) + job_token(""))) {
    for (const fs::directory_entry& entry : fs::directory_iterator(own)) {
      if (entry.path().filename().native().starts_with(AtomicFile::draft_prefix)) fs::remove_all(entry.path());
    }
    ensure_folder(path, S_IRWXU);
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  const fs::path path;
};

class Deliverer {
 public:
  Deliverer(const fs::path& root, const Pulse& pulse)
      : root_(root), pulse_(pulse), staging_(root / record_folder), record_(read_record(root, pulse)) {}

  void run(const Delivery& delivery) {
    std::vector<Change> due = delivery.changes;
    std::erase_if(due, [&](const Change& change) { return !is_due(change); });
    if (std::ranges::any_of(due, &Change::needs_copy)) {
      delivery.unpack(staging_.path);
      std::erase_if(due, [&](const Change& change) { return !is_due(change); });  // That may have taken minutes.
    }
    // The record learns of a version before the folder has it, and forgets the old one only afterwards.
    for (const Change& change : due) {
      if (!change.needs_copy()) continue;
      const Version version = staged_version(change);
      std::vector<Version>& recorded = record_[change.path];
      if (std::ranges::count(recorded, version) == 0) recorded.push_back(version);
    }
    write_record(root_, record_);
    std::for_each(due.rbegin(), due.rend(), [&](const Change& change) { make_room(change); });
    for (const Change& change : due) place(change);
    for (const Change& change : delivery.changes) {
      const Version now = version_at(root_, change.path, pulse_);
      std::erase_if(record_[change.path], [&](const Version& version) { return version != now; });
    }
    write_record(root_, record_);
  }

 private:
  /// False if it has been made. Throws if it may not be.
  bool is_due(const Change& change) {
    if (change.before == change.after) return false;
    const Version now = version_at(root_, change.path, pulse_);
    if (now == change.before && std::ranges::count(record_[change.path], now) > 0) return true;
    if (now.has_content_of(change.after)) return false;
    if (!now.exists()) return true;
    throw Error(fmt::format("its {} has changed while the folder was being shipped, and is left as it is",
                            shell_quote(change.path)));
  }

  /// A file system may have its own idea of what is executable, so this need not be quite what was sent.
  [[nodiscard]] Version staged_version(const Change& change) const {
    Version version = version_at(staging_.path, change.path, pulse_);
    if (!version.has_content_of(change.after)) {
      throw Error(fmt::format(
          "{} has changed on the launcher's host while it was being shipped; try again, or have git ignore it",
          shell_quote(change.path)));
    }
    if (version.kind != Version::Kind::file) return version;
    const std::string what = "cannot write " + shell_quote(change.path);
    const Descriptor file(open((staging_.path / change.path).c_str(), O_RDONLY | O_CLOEXEC), what);
    if (fsync(file.get()) != 0) throw_errno(what);
    return version;
  }

  /// A file that takes another's place needs no room. A folder goes only if it is empty.
  void make_room(const Change& change) {
    const bool is_in_the_way = !change.after.exists() || change.before.is_folder() != change.after.is_folder();
    if (!change.before.exists() || !is_in_the_way || !is_due(change)) return;
    const std::string what = "cannot remove " + shell_quote(change.path);
    const fs::path path = root_ / change.path;
    const int result = change.before.is_folder() ? rmdir(path.c_str()) : unlink(path.c_str());
    if (result != 0 && errno != ENOENT && errno != ENOTEMPTY) throw_errno(what);
  }

  void place(const Change& change) {
    if (!change.needs_copy() || !is_due(change)) return;
    if (const std::string parent = parent_of(change.path);
        !parent.empty() && kind_at(root_, parent) != Version::Kind::folder) {
      throw Error(fmt::format("its {} has stopped being a folder while it was being shipped", shell_quote(parent)));
    }
    const fs::path staged = staging_.path / change.path;
    const fs::path target = root_ / change.path;
    if (change.after.is_folder()) return ensure_folder(target, static_cast<mode_t>(fs::status(staged).permissions()));
    const std::string what = "cannot write " + shell_quote(change.path);
    if (rename(staged.c_str(), target.c_str()) != 0) throw_errno(what);
  }

  const fs::path& root_;
  const Pulse& pulse_;
  Staging staging_;
  Record record_;
};

}  // namespace

Survey survey_folder(const fs::path& root, const Words& paths, const Pulse& pulse) {
  Survey survey;
  for (auto& [path, versions] : read_record(root, pulse)) survey[path].recorded = std::move(versions);
  for (const std::string& path : paths) survey[path];
  for (auto entry = survey.rbegin(); entry != survey.rend(); ++entry) survey[parent_of(entry->first)];
  survey[""].is_writable = may_write_in(root);
  if (std::error_code ignored; fs::is_directory(root, ignored)) survey[""].version.kind = Version::Kind::folder;

  Survey others;
  for (auto& [path, found] : survey) {
    if (path.empty()) continue;
    found.version = version_at(root, path, pulse);
    if (!found.version.is_folder()) continue;
    found.is_writable = may_write_in(root / path) && device_of(root / path) == device_of(root);
    if (!found.is_ours()) continue;
    for (std::error_code ignored; const fs::directory_entry& entry : fs::directory_iterator(root / path, ignored)) {
      const std::string inside = path + '/' + entry.path().filename().native();
      if (survey.contains(inside)) continue;
      others[inside].version.kind = Version::Kind::other;
      break;
    }
  }
  survey.merge(others);
  return survey;
}

void deliver(const fs::path& root, const Delivery& delivery, const Pulse& pulse) {
  const fs::path own = root / record_folder;
  fs::create_directories(root.parent_path());
  ensure_folder(root, delivery.mode);
  ensure_folder(own, 0777);
  const Descriptor lock = lock_record(own, delivery.lock_patience_s, pulse);
  if (!fs::exists(own / ".gitignore")) write_file(own / ".gitignore", "*\n", "cannot write in " + own.native());
  Deliverer(root, pulse).run(delivery);
}

}  // namespace poseidon::launcher

#include "launcher/ship/source_files.h"

#include <fmt/core.h>
#include <fnmatch.h>
#include <poseidon/error.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "core/base/clock.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/process.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/variables.h"
#include "launcher/ship/version.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;

/// Whatever git says.
constexpr auto unshipped_names =
    std::to_array<const char*>({".git", ".hg", ".svn", ".ssh", "__pycache__", ".poseidon_ship*", "poseidon_run.log",
                                "poseidon_log_*", "slurm-*.out", "nohup.out"});
/// A folder that has one of these is a Python environment or a cache, which each host makes for itself.
constexpr auto unshipped_folders_signs = std::to_array<const char*>({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"});

bool folder_has(const fs::path& folder, const char* name) {
  std::error_code ignored;
  return fs::exists(folder / name, ignored);
}

bool is_in_repository(const fs::path& folder) {
  return folder_has(folder, ".git") || (folder.has_relative_path() && is_in_repository(folder.parent_path()));
}

using Amounts = std::map<std::string, std::uintmax_t>;

std::string largest_of(const Amounts& amounts, const std::function<std::string(std::uintmax_t)>& spell) {
  std::vector<std::pair<std::string, std::uintmax_t>> largest(std::min<std::size_t>(amounts.size(), 5));
  std::partial_sort_copy(amounts.begin(), amounts.end(), largest.begin(), largest.end(),
                         [](const auto& one, const auto& other) { return one.second > other.second; });
  Words texts;
  for (const auto& [path, amount] : largest) texts.push_back(fmt::format("{} ({})", shell_quote(path), spell(amount)));
  return join(texts, ", ");
}

class SourceSearch {
 public:
  SourceSearch(const fs::path& root, const Words& withheld, Environment environment)
      : root_(root), environment_(std::move(environment)) {
    // A hook of git's has these, for a repository that need not be the one that is asked about.
    for (const char* name : {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}) environment_.erase(name);
    for (const std::string& path : withheld) {
      if (struct stat status{}; stat(path.c_str(), &status) == 0) withheld_.emplace(status.st_dev, status.st_ino);
    }
    // A repository that ignores this whole folder says nothing about its files.
    if (!folder_has(root, ".git") && is_in_repository(root) && git({"check-ignore", "."}, root).empty()) {
      add_unignored("", {});
    } else {
      add_folder("");
    }
  }

  /// It stops just past the limit on their number.
  Amounts sizes;

 private:
  /// `prefix` is empty, or a folder's path and a slash.
  void add_folder(const std::string& prefix) {
    const fs::path folder = root_ / prefix;
    if (folder_has(folder, ".git")) return add_unignored(prefix, {});
    if (folder_has(folder, ".gitignore")) {
      const JobFolder empty_repository;
      git({"init", "--quiet", "--bare", "--template=", empty_repository.path()}, folder);
      return add_unignored(prefix, {"--git-dir=" + empty_repository.path(), "--work-tree=."});
    }
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
      if (sizes.size() > most_shipped_files) return;
      const std::string path = prefix + entry.path().filename().native();
      if (is_shipped_folder(path)) add_folder(path + '/');
      add_file(path);
    }
    if (error) throw Error(fmt::format("cannot read {}: {}", shell_quote(folder.native()), error.message()));
  }

  void add_unignored(const std::string& prefix, Words arguments) {
    append(arguments, {"ls-files", "-z", "--cached", "--others", "--exclude-standard"});
    for (const std::string& name : split(git(arguments, root_ / prefix), '\0')) {
      if (sizes.size() > most_shipped_files) return;
      // Of a submodule, or another repository inside this one, git gives only the name.
      const std::string path = prefix + name.substr(0, name.find_last_not_of('/') + 1);
      if (name != "./" && folder_has(root_ / path, ".git") && is_shipped_folder(path)) add_folder(path + '/');
      add_file(path);
    }
  }

  /// git also lists files that have been deleted, or whose folder has become a link.
  void add_file(const std::string& path) {
    if (stop_signal() != 0) throw Error(stopped_by_signal());
    struct stat status {};
    if (!has_shipped_name(path) || lstat((root_ / path).c_str(), &status) != 0) return;
    const bool is_withheld = withheld_.contains({status.st_dev, status.st_ino});
    if ((S_ISREG(status.st_mode) || S_ISLNK(status.st_mode)) && !is_withheld) sizes[path] = status.st_size;
  }

  bool has_shipped_name(const std::string& path) {
    const std::string name = fs::path(path).filename();
    const auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
    return std::ranges::none_of(unshipped_names, matches) && is_shipped_folder(parent_of(path));
  }

  bool is_shipped_folder(const std::string& path) {
    if (const auto known = folders_.find(path); known != folders_.end()) return known->second;
    const auto has_sign = [&](const char* sign) { return folder_has(root_ / path, sign); };
    const bool is_shipped = has_shipped_name(path) && kind_at(root_, path) == Version::Kind::folder &&
                            std::ranges::none_of(unshipped_folders_signs, has_sign);
    return folders_[path] = is_shipped;
  }

  /// What it prints. Its status 1 only means "no".
  std::string git(const Words& arguments, const fs::path& folder) const {
    constexpr double patience_s = 120;
    const std::string task = "tell what git ignores in " + shell_quote(folder.native());
    if (!find_program("git", value_of(environment_, "PATH")))
      throw Error(fmt::format("--ship needs git to {}; install it on this host", task));
    Words argv{"git", "-C", folder};
    append(argv, arguments);
    Child child(argv, environment_);
    std::string output;
    std::string errors;
    for (const auto start = Clock::now(); !child.exit() || !child.output.ended();) {
      if (stop_signal() != 0) throw Error(stopped_by_signal());
      if (seconds_since(start) > patience_s) throw Error(fmt::format("--ship cannot {}: git does not end", task));
      wait_readable(std::array{child.descriptor(), child.output.descriptor(), child.errors.descriptor()}, 1);
      output += child.output.take();
      errors += child.errors.take();
    }
    errors += child.errors.take();
    if (child.exit()->code() > 1) throw Error(fmt::format("--ship cannot {}: {}", task, trim(errors)));
    return output;
  }

  const fs::path& root_;
  Environment environment_;
  std::set<std::pair<dev_t, ino_t>> withheld_;
  std::map<std::string, bool> folders_{{"", true}};
};

/// Empty within the limits.
std::string excess_of(const Amounts& sizes) {
  if (sizes.size() > most_shipped_files) {
    Amounts counts;
    for (const auto& file : sizes) {
      const std::size_t slash = file.first.find('/');
      ++counts[slash == std::string::npos ? "." : file.first.substr(0, slash)];
    }
    return fmt::format("more than {} files, which is the limit. Of those counted, the most are in {}",
                       most_shipped_files, largest_of(counts, [](std::uintmax_t n) { return count_of(n, "file"); }));
  }
  const auto add = [](std::uintmax_t sum, const auto& file) { return sum + file.second; };
  const std::uintmax_t bytes = std::accumulate(sizes.begin(), sizes.end(), std::uintmax_t{0}, add);
  if (bytes <= most_shipped_bytes) return "";
  return fmt::format("{}, over the limit of {}. The largest files are {}", size_text(bytes),
                     size_text(most_shipped_bytes), largest_of(sizes, size_text));
}

}  // namespace

SourceFiles list_source_files(const fs::path& root, const Words& withheld, const Environment& environment) try {
  std::error_code ignored;
  const fs::path home = fs::weakly_canonical(value_of(environment, "HOME"), ignored);
  if ((home / "").native().starts_with((root / "").native())) {
    return {{},
            fmt::format("--ship does not copy {}, which holds your keys and your shell's settings; give the program a "
                        "folder of its own, and start from there",
                        shell_quote(root.native()))};
  }
  const Amounts sizes = SourceSearch(root, withheld, environment).sizes;
  if (const std::string excess = excess_of(sizes); !excess.empty()) {
    return {{},
            fmt::format("--ship would copy {}. Move away what the hosts do not need from here, or have git ignore it",
                        excess)};
  }
  SourceFiles files;
  for (const auto& file : sizes) files.paths.push_back(file.first);
  return files;
} catch (const Error& error) {
  return {{}, error.what()};
}

std::string size_text(std::uintmax_t bytes) {
  if (bytes < 1024) return count_of(bytes, "byte");
  constexpr auto units = std::to_array<std::string_view>({"KiB", "MiB", "GiB", "TiB"});
  const auto* unit = units.begin();
  auto amount = static_cast<double>(bytes) / 1024;
  for (; amount >= 1024 && unit + 1 != units.end(); ++unit) amount /= 1024;
  return fmt::format("{:.4g} {}", amount, *unit);
}

}  // namespace poseidon::launcher

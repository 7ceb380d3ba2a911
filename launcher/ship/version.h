// What a folder has at one path, in a form that two hosts can compare.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "launcher/os/json_line.h"

namespace poseidon::launcher {

/// The limits on all that is shipped. It is for code, and data has better ways to travel.
constexpr std::uintmax_t most_shipped_bytes = 500 << 20;
constexpr std::size_t most_shipped_files = 20'000;

struct Version {
  /// `other` is what cannot have been shipped: a pipe, or a file that is too large, unreadable or in flux.
  enum class Kind : std::uint8_t { none, folder, file, link, other };

  Kind kind = Kind::none;
  std::string content = {};  ///< A file's SHA-256, a link's target, or why it is `other`.
  bool is_executable = false;

  [[nodiscard]] bool exists() const { return kind != Kind::none; }
  [[nodiscard]] bool is_folder() const { return kind == Kind::folder; }
  [[nodiscard]] bool has_content_of(const Version& that) const { return kind == that.kind && content == that.content; }
  bool operator==(const Version&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Version, kind, content, is_executable)

/// By paths such as "nets/small.py". The folders on the way to a path are in it too.
using Tree = std::map<std::string, Version>;

/// Long work calls this often, to show that it goes on. It may throw to end the work.
using Pulse = std::function<void()>;

/// "nets" for "nets/small.py", and empty for "nets".
std::string parent_of(const std::string& path);

/// These follow no link below `root`, so nothing is at a path that leads through one.
Version::Kind kind_at(const std::filesystem::path& root, const std::string& path);
Version version_at(const std::filesystem::path& root, const std::string& path, const Pulse& pulse);

}  // namespace poseidon::launcher

// Reads a TOML or JSON file into keys and values. It knows nothing of the schema.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/settings/config_value.h"

namespace poseidon {

struct FileEntry {
  std::string key;
  std::size_t line = 0;
  std::optional<SettingValue> value;  ///< Empty: JSON's null.
};

/// Returns the text without a byte order mark, and with "\n" for a lone "\r" as the end of a line. Throws if the file
/// is empty, or too large for settings.
std::string read_text_file(const std::string& path, std::string_view content = "settings");

bool is_json_file(const std::string& path);

/// The entries in the file's order, with no key twice. Throws Error with the file, the line and the cause.
std::vector<FileEntry> read_config_file(const std::string& path);

// One for each format. `path` is only for messages.
std::vector<FileEntry> parse_json_config(const std::string& path, const std::string& text);
std::vector<FileEntry> parse_toml_config(const std::string& path, std::string_view text);

/// Throws the Error for a value that is a table, or a list of anything but text.
[[noreturn]] void refuse_structure(const std::string& path, const FileEntry& entry);

}  // namespace poseidon

// TOML as a source of settings.
#include <fmt/format.h>
#include <poseidon/error.h>
#include <toml++/toml.h>

#include <algorithm>
#include <sstream>

#include "core/settings/config_file.h"

namespace poseidon {
namespace {

using Form = SettingValue::Form;

/// The start of the line that has all of its keys. A list of hosts has many dots too, and lies beyond that.
std::string_view keys_part(std::string_view line) {
  // Only after the last quote is a "#" sure to open a comment.
  line = trim(line.substr(0, line.find('#', line.find_last_of("\"'") + 1)));
  const bool opens_table = line.starts_with('[') || line.find('{') != std::string_view::npos;
  return opens_table ? line : line.substr(0, line.rfind('=') + 1);
}

/// toml++ limits the nesting of values, but dotted keys of very many parts overflow its stack, and its time grows
/// with the square of the sections.
void check_limits(const std::string& path, std::string_view text) {
  constexpr int limit = 1000;
  std::istringstream lines{std::string(text)};
  std::ptrdiff_t tables = 0;
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    const std::string_view keys = keys_part(line);
    tables += std::ranges::count(keys, '.') + (keys.starts_with('[') ? 1 : 0);
    if (tables <= limit) continue;
    throw Error(fmt::format("{}:{}: over the limit of {} sections and dots in keys", path, number, limit));
  }
}

toml::table parse_table(const std::string& path, std::string_view text) {
  check_limits(path, text);
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const bool is_named_toml = lowercase(path).ends_with(".toml");
    throw Error(fmt::format("{}:{}: not valid TOML: {}{}", path, error.source().begin.line, error.description(),
                            is_named_toml ? "" : " (if the file is JSON, end its name in .json)"));
  }
}

/// Empty for what no setting can be.
std::optional<SettingValue> value_of(const toml::node& node) {
  if (const auto* text = node.as_string()) return SettingValue{Form::text, text->get(), {}};
  if (const auto* number = node.as_integer()) return SettingValue{Form::literal, fmt::to_string(number->get()), {}};
  if (const auto* real = node.as_floating_point()) return SettingValue{Form::literal, fmt::to_string(real->get()), {}};
  if (const auto* truth = node.as_boolean()) return SettingValue{Form::literal, fmt::to_string(truth->get()), {}};
  if (!node.is_array()) return std::nullopt;
  SettingValue list{Form::list, "", {}};
  for (const toml::node& item : *node.as_array()) {
    if (!item.is_string()) return std::nullopt;
    list.items.push_back(item.as_string()->get());
  }
  return list;
}

}  // namespace

std::vector<FileEntry> parse_toml_config(const std::string& path, std::string_view text) {
  const toml::table table = parse_table(path, text);
  std::vector<FileEntry> entries;
  for (const auto& [key, node] : table) {
    entries.push_back({std::string(key.str()), key.source().begin.line, value_of(node)});
  }
  std::sort(entries.begin(), entries.end(), [](const FileEntry& a, const FileEntry& b) { return a.line < b.line; });
  for (const FileEntry& entry : entries) {
    if (!entry.value) refuse_structure(path, entry);
  }
  return entries;
}

}  // namespace poseidon

// TOML as a source of settings.
#include <fmt/format.h>
#include <poseidon/error.h>
#include <toml++/toml.h>

#include <algorithm>

#include "core/settings/config_file.h"

namespace poseidon {
namespace {

using Form = SettingValue::Form;

constexpr int max_nesting = 16;
constexpr int max_keys = 1000;

/// The index of the last character of the string whose opening quote is at `first`.
std::size_t string_end(std::string_view text, std::size_t first) {
  const char quote = text[first];
  const std::string triple(3, quote);
  const bool is_multiline = text.substr(first, 3) == triple;
  for (std::size_t i = first + (is_multiline ? 3 : 1); i < text.size(); ++i) {
    if (text[i] == '\\' && quote == '"') {
      ++i;
    } else if (!is_multiline && text[i] == quote) {
      return i;
    } else if (is_multiline && text.substr(i, 3) == triple) {
      return std::min(text.find_first_not_of(quote, i), text.size()) - 1;
    }
  }
  return text.size();
}

/// toml++ has no such limits: a long dotted key overflows its stack, and its time grows with the square of the
/// sections.
void check_limits(const std::string& path, std::string_view text) {
  int keys = 0;
  int brackets = 0;
  int dots = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '#') i = std::min(text.find('\n', i), text.size());
    if (c == '"' || c == '\'') i = string_end(text, i);
    if (c == '[' || c == '{') ++brackets;
    if (c == ']' || c == '}') --brackets;
    if (c == '#' || c == '\n' || c == ',' || c == '=') dots = 0;
    if (c == '.') ++dots;
    if (c == '=' || c == '[') ++keys;
    if (brackets + dots <= max_nesting && keys <= max_keys) continue;
    const auto line = std::count(text.begin(), text.begin() + i, '\n') + 1;
    if (keys > max_keys)
      throw Error(fmt::format("{}:{}: over the limit of {} keys and sections", path, line, max_keys));
    throw Error(fmt::format("{}:{}: nesting is over the limit of {} levels", path, line, max_nesting));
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

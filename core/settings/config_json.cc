// JSON as a source of settings. Comments are allowed.
#include <fmt/format.h>
#include <poseidon/error.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <tuple>
#include <utility>

#include "core/settings/config_file.h"

namespace poseidon {
namespace {

using Event = nlohmann::json::parse_event_t;

/// Empty for null.
std::optional<SettingValue> setting_of(const nlohmann::json& value) {
  if (value.is_null()) return std::nullopt;
  if (value.is_array()) return SettingValue{SettingValue::Form::list, "", value};
  if (value.is_string()) return SettingValue{SettingValue::Form::text, value, {}};
  const std::string text = value.is_number_float() ? fmt::to_string(value.get<double>()) : value.dump();
  return SettingValue{SettingValue::Form::literal, text, {}};
}

}  // namespace

std::vector<FileEntry> parse_json_config(const std::string& path, const std::string& text) {
  std::istringstream stream(text);
  auto parsers_line = [&, counted = text.begin(), line = std::size_t{1}]() mutable {
    const auto read = text.begin() + stream.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    const auto last = std::max(counted, read == text.begin() ? read : read - 1);
    return line += std::count(std::exchange(counted, last), last, '\n');
  };
  std::vector<FileEntry> entries;
  std::map<std::string, std::size_t> lines;
  // This follows the parser, so it sees a key's line and its repeats, and stops at the first nesting.
  const auto follow = [&](int depth, Event event, const nlohmann::json& parsed) {
    if (depth == 0) {
      if (event == Event::object_start || event == Event::object_end) return true;
      throw Error(fmt::format("{}: expected one JSON object, {{...}}, of settings", path));
    }
    if (event == Event::key) {
      const FileEntry& entry = entries.emplace_back(FileEntry{parsed, parsers_line(), std::nullopt});
      const auto [first, is_new] = lines.emplace(entry.key, entry.line);
      if (is_new) return true;
      throw Error(
          fmt::format("{}:{}: {} is already set on line {}", path, entry.line, excerpt(entry.key), first->second));
    }
    if (event == Event::object_start || (depth > 1 && !parsed.is_string())) refuse_structure(path, entries.back());
    if (depth == 1 && event != Event::array_start) entries.back().value = setting_of(parsed);
    return true;
  };
  try {
    std::ignore = nlohmann::json::parse(stream, follow, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const nlohmann::json::exception& error) {
    // The library's text is "[its code] parse error at line L, column C: cause", and may quote a token of any length.
    const std::string_view what = error.what();
    const std::size_t start = what.find(what.find(": ") != std::string_view::npos ? ": " : "] ") + 2;
    throw Error(fmt::format("{}:{}: not valid JSON: {}", path, parsers_line(), what.substr(start, 250)));
  }
  return entries;
}

}  // namespace poseidon

#include "core/settings/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>

#include "core/settings/config_file.h"
#include "core/settings/config_schema.h"
#include "core/settings/original.h"

namespace poseidon {
namespace {

constexpr std::string_view variable_prefix = "POSEIDON_";

struct Assignment {
  const SchemaKey* key;
  SettingValue value;
  std::string source;  ///< Where it was written, for messages.
};
using Assignments = std::vector<Assignment>;

/// The optimal string alignment distance: `edits[i][j]` turns the first i characters of `a` into the first j of `b`.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector edits(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i <= a.size(); ++i) edits[i][0] = i;
  for (std::size_t j = 0; j <= b.size(); ++j) edits[0][j] = j;
  for (std::size_t i = 1; i <= a.size(); ++i) {
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t change = a[i - 1] == b[j - 1] ? 0 : 1;
      edits[i][j] = std::min({edits[i - 1][j] + 1, edits[i][j - 1] + 1, edits[i - 1][j - 1] + change});
      const bool swapped = i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1];
      if (swapped) edits[i][j] = std::min(edits[i][j], edits[i - 2][j - 2] + 1);
    }
  }
  return edits[a.size()][b.size()];
}

/// With the count of characters to add, drop, change or swap.
std::pair<const SchemaKey*, std::size_t> nearest_key(std::string_view name) {
  constexpr std::size_t compared_length = 64;  // Far longer than any key.
  const std::string lower = lowercase(name.substr(0, compared_length));
  const auto edits = [&](const SchemaKey& key) { return edit_distance(lower, key.name); };
  const SchemaKey& nearest = *std::ranges::min_element(schema(), {}, edits);
  return {&nearest, edits(nearest)};
}

/// `place` opens the message for an unknown name.
const SchemaKey* find_key(std::string_view name, std::string_view place) {
  const auto [key, edits] = nearest_key(name);
  if (key->name == name) return key;
  if (edits > std::max(name.size(), key->name.size()) / 2) {
    throw Error(fmt::format("{}unknown setting {}; `psd_run -h` lists the settings", place, excerpt(name)));
  }
  throw Error(fmt::format(R"({}unknown setting {}; did you mean "{}"?)", place, excerpt(name), key->name));
}

Assignments from_arguments(const Settings& arguments) {
  Assignments assignments;
  for (const auto& [spelling, text] : arguments) {
    std::string name = spelling;
    std::replace(name.begin(), name.end(), '-', '_');
    const SchemaKey* const key = find_key(name, "");
    for (const Assignment& earlier : assignments) {
      if (earlier.key == key) throw Error(fmt::format("argument {} is given twice, with - and with _", name));
    }
    assignments.push_back({key, {.text = text}, "argument " + name});
  }
  return assignments;
}

/// Others use the prefix too (Kubernetes does, for a service named poseidon), so only a near miss counts as a mistake.
Assignments from_variables(const Environment& environment) {
  Assignments assignments;
  for (const auto& [name, text] : environment) {
    if (!name.starts_with(variable_prefix) || text.empty()) continue;
    const auto [key, edits] = nearest_key(name.substr(variable_prefix.size()));
    if (name == variable_of(key->name)) {
      assignments.push_back({key, {.text = text}, "variable " + name});
    } else if (edits <= std::min<std::size_t>(2, key->name.size() / 3)) {
      throw Error(fmt::format("unknown variable {}; did you mean {}?", name, variable_of(key->name)));
    }
  }
  return assignments;
}

Assignments from_file(const std::string& path) {
  Assignments assignments;
  for (FileEntry& entry : read_config_file(path)) {
    const std::string place = fmt::format("{}:{}: ", path, entry.line);
    const SchemaKey* const key = find_key(entry.key, place);
    if (key->name == file_key) {
      throw Error(fmt::format("{}{} is an argument or a variable; one file cannot name another", place, file_key));
    }
    if (entry.value) assignments.push_back({key, std::move(*entry.value), place + entry.key});
  }
  return assignments;
}

void assign(Config& config, const Assignments& assignments) {
  for (const auto& [key, value, source] : assignments) {
    try {
      key->set(config, value);
    } catch (const Error& error) {
      throw Error(fmt::format("{}: {}", source, error.what()));
    }
    if (key->name != file_key)
      config.given[std::string(key->name)] = value.text + fmt::to_string(fmt::join(value.items, ","));
  }
}

}  // namespace

std::vector<SettingKey> setting_keys() {
  static const Settings helps = [] {
    Settings defaults = shared_settings(Config());
    Settings texts;
    for (const SchemaKey& key : schema()) {
      texts.emplace(key.name, fmt::format(fmt::runtime(key.help), defaults[std::string(key.name)]));
    }
    return texts;
  }();
  std::vector<SettingKey> keys;
  for (const SchemaKey& key : schema()) keys.push_back({key.name, helps.at(std::string(key.name))});
  return keys;
}

std::string variable_of(std::string_view key) {
  std::string name(variable_prefix);
  for (const char c : key) name += c == '_' ? c : static_cast<char>(c - 'a' + 'A');
  return name;
}

Environment process_environment() {
  Environment environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string_view::npos) environment.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return environment;
}

Config load_config(const Settings& arguments, const Environment& environment) {
  // Later assignments win.
  Assignments overrides = from_variables(environment);
  for (Assignment& argument : from_arguments(arguments)) overrides.push_back(std::move(argument));

  std::string path;
  for (const Assignment& assignment : overrides) {
    if (assignment.key->name == file_key) path = assignment.value.text;
  }

  Config config;
  config.file = path;
  if (is_json_file(path)) config.username = original::json_username;
  if (!path.empty()) assign(config, from_file(path));
  assign(config, overrides);
  return config;
}

void check_training(const Config& config, std::size_t workers, std::size_t servers) {
  if (workers == 1) return;
  if (config.compression != 1 && (config.staleness != 0 || config.scheme == "ps")) {
    throw Error(fmt::format("'compression' works among the workers, but with {} all traffic goes to the servers",
                            config.staleness != 0 ? "'staleness'" : "the 'scheme' ps"));
  }
  if (config.staleness == 0) return;
  if (config.scheme != "auto" && config.scheme != "ps") {
    throw Error(
        fmt::format("with 'staleness', the servers hold the parameters, so 'scheme' cannot be {}", config.scheme));
  }
  if (servers == 0) {
    throw Error("'staleness' needs a server to hold the parameters; name one in 'server_nodes', or set 'servers'");
  }
}

Settings shared_settings(const Config& config) {
  Settings shared;
  for (const SchemaKey& key : schema()) {
    if (key.shared != nullptr) shared.emplace(key.name, key.shared(config));
  }
  return shared;
}

}  // namespace poseidon

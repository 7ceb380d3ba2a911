// A job's settings, as a program gives them.
#pragma once

#include <poseidon/error.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace poseidon {

/// Settings by key, as they would be typed after a flag: {{"scheme", "ps"}, {"block_size", "1MiB"}}.
/// They beat the POSEIDON_* variables, which beat the file that the key "cluster_config" names.
using Settings = std::map<std::string, std::string>;

struct SettingKey {
  std::string_view name;
  std::string_view help;
};

/// Every key that `Settings` may hold, for a program that offers them as flags.
POSEIDON_API std::vector<SettingKey> setting_keys();

}  // namespace poseidon

// The table of settings: each key's name, help, parser and canonical spelling.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/settings/config.h"
#include "core/settings/config_value.h"

namespace poseidon {

/// The key that names the file. It has no place in `Config`, nor in a file.
constexpr std::string_view file_key = "cluster_config";

struct SchemaKey {
  std::string_view name;
  std::string_view help;  ///< "{}" stands for the default, which `Config` has.
  void (*set)(Config& config, const SettingValue& value);
  /// The value's canonical spelling. Null for a key on which ranks may differ.
  std::string (*shared)(const Config& config) = nullptr;
};

std::span<const SchemaKey> schema();

}  // namespace poseidon

// Reads a model's description.
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <optional>
#include <sstream>
#include <string_view>
#include <system_error>

#include "worker/base/fail.h"
#include "worker/built_in_models.h"
#include "worker/network/architecture.h"

namespace worker {
namespace {

constexpr std::size_t max_file_bytes = std::size_t{32} << 10;
constexpr std::size_t max_layers = 256;
constexpr std::int64_t max_outputs = 1'000'000;
constexpr std::int64_t max_kernel = 64;
/// In the order of `LayerType`.
constexpr std::array<std::string_view, 5> type_names = {"conv", "max_pool", "relu", "flatten", "linear"};

std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(max_file_bytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    fail("{}: {}; --model takes cnn, mlp or a TOML file", path, std::generic_category().message(errno));
  }
  text.resize(file.gcount());
  if (text.size() > max_file_bytes) fail("{}: a model file may have at most {} bytes", path, max_file_bytes);
  return text;
}

std::string place(const toml::source_region& source) { return fmt::format("{}:{}", *source.path, source.begin.line); }

std::string spelling(const toml::node& value) {
  if (value.is_table()) return "a table";
  if (value.is_array()) return "an array";
  std::ostringstream text;
  text << toml::toml_formatter(value, toml::format_flags::none);
  return text.str();
}

/// One [[layer]] table. It remembers the keys that were asked for, so that any other can be refused.
class LayerTable {
 public:
  explicit LayerTable(const toml::table& table) : table_(table) {}

  LayerType type() {
    const toml::node* value = table_.get("type");
    if (value == nullptr) {
      fail("{}: the layer needs the key 'type', one of: {}", place(table_.source()), fmt::join(type_names, ", "));
    }
    const auto* name = std::ranges::find(type_names, value->value_or(std::string_view()));
    if (name == type_names.end()) {
      fail("{}: the type is {}, but must be one of: {}", place(value->source()), spelling(*value),
           fmt::join(type_names, ", "));
    }
    text_ = type_name_ = *name;
    return static_cast<LayerType>(name - type_names.begin());
  }

  /// Without a fallback the key is required. `finish` reports its absence, since a misspelling is the likelier cause.
  std::int64_t integer(std::string_view key, std::int64_t least, std::int64_t most,
                       std::optional<std::int64_t> fallback = {}) {
    known_.push_back(key);
    const toml::node* value = table_.get(key);
    if (value == nullptr && !fallback) {
      missing_ = key;
      return most;
    }
    const auto number = value == nullptr ? fallback : value->value_exact<std::int64_t>();
    if (value != nullptr && (!number || *number < least || *number > most)) {
      fail("{}: '{}' is {}, but must be an integer from {} to {}", place(value->source()), key, spelling(*value), least,
           most);
    }
    text_ += fmt::format(" {}={}", key, *number);
    return *number;
  }

  /// Returns the layer in one spelling.
  [[nodiscard]] std::string finish() const {
    for (const auto& [key, value] : table_) {
      if (std::ranges::find(known_, key.str()) == known_.end()) {
        fail("{}: unknown key '{}'; a {} layer has: {}", place(key.source()), key.str(), type_name_,
             fmt::join(known_, ", "));
      }
    }
    if (!missing_.empty()) fail("{}: a {} layer needs the key '{}'", place(table_.source()), type_name_, missing_);
    return text_;
  }

 private:
  const toml::table& table_;
  std::vector<std::string_view> known_ = {"type"};
  std::string_view type_name_;
  std::string_view missing_;
  std::string text_;
};

LayerSpec read_layer(const toml::table& table) {
  LayerTable keys(table);
  LayerSpec spec{.type = keys.type(), .origin = place(table.source())};
  if (spec.type == LayerType::conv) {
    spec.outputs = keys.integer("channels", 1, max_outputs);
    spec.kernel = keys.integer("kernel", 1, max_kernel);
    spec.stride = keys.integer("stride", 1, max_kernel, 1);
    spec.padding = keys.integer("padding", 0, spec.kernel - 1, 0);
  } else if (spec.type == LayerType::max_pool) {
    spec.kernel = keys.integer("kernel", 1, max_kernel);
    spec.stride = keys.integer("stride", 1, max_kernel, spec.kernel);
    spec.padding = keys.integer("padding", 0, spec.kernel / 2, 0);
  } else if (spec.type == LayerType::linear) {
    spec.outputs = keys.integer("outputs", 1, max_outputs);
  }
  spec.text = keys.finish();
  return spec;
}

toml::table parse(const std::string& name) {
  try {
    if (name == "cnn") return toml::parse(cnn_text, name);
    if (name == "mlp") return toml::parse(mlp_text, name);
    return toml::parse(read_text(name), name);
  } catch (const toml::parse_error& error) {
    fail("{}:{}: not valid TOML: {}", name, error.source().begin.line, error.description());
  }
}

}  // namespace

std::vector<LayerSpec> read_model(const std::string& name_or_path) {
  const toml::table root = parse(name_or_path);
  for (const auto& [key, value] : root) {
    if (key.str() != "layer") {
      fail("{}: unknown key '{}'; a model file holds only [[layer]] tables", place(key.source()), key.str());
    }
    if (!value.is_array_of_tables()) {
      fail("{}: 'layer' must be a list of tables; start each with [[layer]]", place(key.source()));
    }
  }
  const toml::array* layers = root["layer"].as_array();
  if (layers == nullptr) fail("{}: the model has no [[layer]] table", name_or_path);
  if (layers->size() > max_layers) {
    fail("{}: the model has {} layers, and the limit is {}", name_or_path, layers->size(), max_layers);
  }

  std::vector<LayerSpec> specs;
  for (const toml::node& layer : *layers) specs.push_back(read_layer(*layer.as_table()));
  return specs;
}

}  // namespace worker

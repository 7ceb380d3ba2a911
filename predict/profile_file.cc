// Reads a profile, and checks each of its keys.
#include <fmt/core.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <set>

#include "core/math/tensor_view.h"
#include "core/settings/config_value.h"
#include "predict/predict.h"

namespace poseidon {
namespace {

using nlohmann::json;

constexpr std::uintmax_t most_file_bytes = 512 * mebibyte;
constexpr int most_depth = 8;
constexpr double most_ms = 1e9;
constexpr double most_count = 1e12;

std::string shown(const json& value) { return excerpt(value.is_string() ? value.get<std::string>() : value.dump()); }

/// One JSON object, whose members are taken by name.
class Members {
 public:
  Members(const json& object, std::initializer_list<std::string_view> keys) : object_(object) {
    if (!object.is_object()) throw Error(fmt::format("expected an object in braces, but found {}", shown(object)));
    for (const auto& [key, value] : object.items()) {
      if (std::ranges::find(keys, key) != keys.end()) continue;
      throw Error(fmt::format("unknown key {}; the keys are {}", excerpt(key), fmt::join(keys, ", ")));
    }
  }

  [[nodiscard]] bool has(const char* key) const { return object_.contains(key) && !object_[key].is_null(); }

  [[nodiscard]] const json& at(const char* key, bool (json::*is_right)() const noexcept, std::string_view kind) const {
    if (!has(key)) throw Error(fmt::format("\"{}\" is missing", key));
    if (!(object_[key].*is_right)()) refuse(key, kind);
    return object_[key];
  }

  [[nodiscard]] double number(const char* key, double least, double most) const {
    const std::string kind = fmt::format("a number from {:g} to {:g}", least, most);
    const double value = at(key, &json::is_number, kind);
    if (value < least || value > most) refuse(key, kind);
    return value;
  }

  [[nodiscard]] std::int64_t count(const char* key, double most) const {
    if (!is_count(at(key, &json::is_number, "a whole number"), most)) {
      refuse(key, fmt::format("a whole number from 0 to {:g}", most));
    }
    return object_[key];
  }

  /// The first word is the default.
  [[nodiscard]] std::size_t choice(const char* key, std::initializer_list<std::string_view> words) const {
    if (!has(key)) return 0;
    const auto* const found = std::ranges::find(words, lowercase(at(key, &json::is_string, "text").get<std::string>()));
    if (found == words.end()) refuse(key, fmt::format("one of {}", fmt::join(words, ", ")));
    return found - words.begin();
  }

  [[nodiscard]] Shape shape(const char* key) const {
    constexpr std::string_view kind = "a list of whole numbers";
    const json& extents = at(key, &json::is_array, kind);
    if (!std::ranges::all_of(extents, [](const json& each) { return is_count(each, most_count); })) refuse(key, kind);
    return extents;
  }

 private:
  static bool is_count(const json& value, double most) {
    return value.is_number() && value >= 0 && value <= most && std::trunc(value.get<double>()) == value.get<double>();
  }

  [[noreturn]] void refuse(const char* key, std::string_view kind) const {
    throw Error(fmt::format("\"{}\" must be {}, but is {}", key, kind, shown(object_[key])));
  }

  const json& object_;
};

void add_layer(Profile& profile, const json& entry) {
  constexpr std::array types{DType::float32, DType::float64, DType::float16, DType::bfloat16};
  constexpr std::array kinds{FactorKind::none, FactorKind::linear, FactorKind::embedding, FactorKind::sparse,
                             FactorKind::tied};
  const Members members(entry, {"name", "shape", "dtype", "factors", "rows", "input_ms", "ready_ms", "product_ms"});
  const DType dtype = types.at(members.choice("dtype", {"float32", "float64", "float16", "bfloat16"}));
  Layer layer{members.at("name", &json::is_string, "text"),
              {nullptr, dtype, members.shape("shape")},
              kinds.at(members.choice("factors", {"none", "linear", "embedding", "sparse", "tied"}))};
  check_shape(layer.weights, "it");
  if (layer.factors != FactorKind::none) {
    if (layer.weights.shape.size() != 2) throw Error("only a matrix has factors, so \"shape\" must have two numbers");
    layer.most_rows = members.count("rows", most_count);
  }
  for (const char* key : {"rows", "input_ms", "product_ms"}) {
    if (layer.factors == FactorKind::none && members.has(key)) {
      throw Error(fmt::format(R"("{}" is for a layer with "factors")", key));
    }
  }
  const double ready_ms = members.number("ready_ms", 0, most_ms);
  LayerTimes times{ready_ms / 1e3};
  if (members.has("input_ms")) times.input_s = members.number("input_ms", 0, ready_ms) / 1e3;
  if (members.has("product_ms")) times.product_s = members.number("product_ms", 0, most_ms) / 1e3;
  profile.layers.push_back(std::move(layer));
  profile.times.push_back(times);
}

Profile profile_from(const json& root) {
  const Members members(root, {"gemm_gflops", "add_gbytes_per_s", "threads", "gathered_bytes", "layers"});
  Profile profile{{.gemm_flops_per_s = 1e9 * members.number("gemm_gflops", 1e-3, 1e9),
                   .add_bytes_per_s = 1e9 * members.number("add_gbytes_per_s", 1e-3, 1e9)},
                  members.has("threads") ? static_cast<int>(members.count("threads", 1e6)) : 0,
                  members.has("gathered_bytes") ? members.number("gathered_bytes", 0, most_count) : 0};
  for (const json& entry : members.at("layers", &json::is_array, "a list")) {
    try {
      add_layer(profile, entry);
    } catch (const Error& error) {
      throw Error(fmt::format("layer {}: {}", profile.layers.size() + 1, error.what()));
    }
  }
  if (std::ranges::none_of(profile.times, [](const LayerTimes& times) { return times.ready_s > 0; })) {
    throw Error(R"(the step takes no time: some layer must have a "ready_ms" above 0)");
  }
  return profile;
}

/// Drops a trace's events as they are read.
json parse_without_events(std::istream& file, bool& is_trace) {
  std::vector<std::set<std::string>> keys(most_depth + 2);
  const auto keep = [&](int depth, json::parse_event_t event, const json& parsed) {
    if (depth > most_depth) throw Error(fmt::format("it has more than {} levels of nesting", most_depth));
    if (event == json::parse_event_t::object_start) keys[depth + 1].clear();
    if (event != json::parse_event_t::key) return true;
    const auto& key = parsed.get_ref<const std::string&>();
    if (!keys[depth].insert(key).second) throw Error(fmt::format("{} is given twice", excerpt(key)));
    is_trace |= key == "traceEvents";
    return key != "traceEvents";
  };
  return json::parse(file, keep, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

}  // namespace

Profile read_profile(const std::string& path) {
  try {
    if (std::filesystem::is_other(path)) throw Error("it must be a regular file");
    if (std::filesystem::file_size(path) > most_file_bytes) {
      throw Error(fmt::format("the file is over the limit of {} MiB", most_file_bytes / mebibyte));
    }
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::system_error(errno, std::generic_category());
    bool is_trace = false;
    const json root = parse_without_events(file, is_trace);
    if (!root.contains("profile") && is_trace) {
      throw Error(
          "this trace has no profile, which takes some steps of a model on the CPU, with a dense gradient and no "
          "'staleness'");
    }
    return profile_from(root.contains("profile") ? root["profile"] : root);
  } catch (const std::system_error& error) {
    throw Error(fmt::format("{}: cannot read it: {}", path, error.code().message()));
  } catch (const json::exception& error) {
    const std::string_view cause = error.what();
    throw Error(fmt::format("{}: {}", path, cause.substr(cause.find("] ") + 2)));
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", path, error.what()));
  }
}

}  // namespace poseidon

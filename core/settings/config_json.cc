// JSON as a source of settings. Comments are allowed.
#include <fmt/format.h>
#include <poseidon/error.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/settings/config_file.h"

namespace poseidon {
namespace {

/// Collects entries as the parser meets them, so it sees a key's line and its repeats, and stops at the first nesting.
class EntryReader final : public nlohmann::json::json_sax_t {
 public:
  EntryReader(const std::string& path, const std::string& text) : path_(path), text_(text), stream_(text) {}

  std::vector<FileEntry> read() {
    nlohmann::json::sax_parse(stream_, this, nlohmann::json::input_format_t::json, /*strict=*/true,
                              /*ignore_comments=*/true);
    return std::move(entries_);
  }

  bool start_object(std::size_t /*size*/) override {
    if (in_object_) refuse_structure(path_, entry());
    in_object_ = true;
    return true;
  }
  bool end_object() override { return true; }

  bool key(std::string& name) override {
    const std::size_t here = line_at(static_cast<std::size_t>(stream_.tellg()));
    const auto [first, is_new] = lines_.emplace(name, here);
    if (!is_new) {
      throw Error(fmt::format("{}:{}: {} is already set on line {}", path_, here, excerpt(name), first->second));
    }
    entries_.push_back({name, here, std::nullopt});
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    set(SettingValue::Form::list, "");
    in_list_ = true;
    return true;
  }
  bool end_array() override {
    in_list_ = false;
    return true;
  }

  bool string(std::string& text) override {
    if (!in_list_) return set(SettingValue::Form::text, text);
    entry().value->items.push_back(text);
    return true;
  }
  bool null() override {
    set_literal("null");
    entry().value.reset();
    return true;
  }
  bool boolean(bool value) override { return set_literal(fmt::to_string(value)); }
  bool number_integer(std::int64_t value) override { return set_literal(fmt::to_string(value)); }
  bool number_unsigned(std::uint64_t value) override { return set_literal(fmt::to_string(value)); }
  bool number_float(double value, const std::string& /*text*/) override { return set_literal(fmt::to_string(value)); }
  bool binary(nlohmann::json::binary_t& /*bytes*/) override { refuse_structure(path_, entry()); }

  bool parse_error(std::size_t position, const std::string& token, const nlohmann::json::exception& error) override {
    // The library's text is "[its code] parse error at line L, column C: cause", and may quote a token of any length.
    std::string cause = error.what();
    const std::size_t colon = cause.find(": ");
    cause.erase(0, (colon != std::string::npos ? colon : cause.find("] ")) + 2);
    if (const std::size_t at = cause.find("'" + token + "'"); at != std::string::npos) {
      cause.replace(at, token.size() + 2, excerpt(token));
    }
    throw Error(fmt::format("{}:{}: not valid JSON: {}", path_, line_at(position - 1), cause));
  }

 private:
  FileEntry& entry() {
    if (entries_.empty()) throw Error(fmt::format("{}: expected one JSON object, {{...}}, of settings", path_));
    return entries_.back();
  }

  bool set(SettingValue::Form form, const std::string& text) {
    if (in_list_) refuse_structure(path_, entry());
    entry().value = SettingValue{form, text, {}};
    return true;
  }
  bool set_literal(const std::string& text) { return set(SettingValue::Form::literal, text); }

  /// Counts on from the last call, since the parser only moves forward.
  std::size_t line_at(std::size_t position) {
    for (; counted_ < std::min(position, text_.size()); ++counted_) line_ += text_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  const std::string& path_;
  const std::string& text_;
  std::istringstream stream_;
  std::vector<FileEntry> entries_;
  std::map<std::string, std::size_t> lines_;
  std::size_t counted_ = 0;
  std::size_t line_ = 1;
  bool in_object_ = false;
  bool in_list_ = false;
};

}  // namespace

std::vector<FileEntry> parse_json_config(const std::string& path, const std::string& text) {
  return EntryReader(path, text).read();
}

}  // namespace poseidon

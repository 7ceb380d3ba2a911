// A setting's value as it was written, and its conversions. They throw Error with the cause alone: the caller knows
// the key and where it stood.
#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace poseidon {

struct SettingValue {
  enum class Form : std::uint8_t {
    text,     ///< An argument, a variable, or a string in a file.
    literal,  ///< A number or a boolean in a file, spelled out in `text`.
    list,     ///< A list of strings in a file, in `items`.
  };
  Form form = Form::text;
  std::string text = {};
  std::vector<std::string> items = {};
};

/// The most entries in a list of hosts or roles.
constexpr int max_list_entries = 65536;

std::string lowercase(std::string_view text);
std::string_view trim(std::string_view text);
/// Whether every character is an ASCII letter, a digit, or one of `punctuation`.
bool is_alphanumeric(std::string_view text, std::string_view punctuation);

/// Empty unless the whole text is such a number.
template <class Number>
std::optional<Number> to_number(std::string_view text) {
  Number number{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && stop == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

/// The user's text, fit for a message: in quotes, escaped, and cut short if it is long.
std::string excerpt(std::string_view text);

/// Whether the value is this word, in any case.
bool is_word(const SettingValue& value, std::string_view word);

/// The index of the word that the value spells.
std::size_t parse_choice(const SettingValue& value, std::initializer_list<std::string_view> words);

bool parse_boolean(const SettingValue& value);
int parse_integer(const SettingValue& value, int least, int most);
std::size_t parse_bytes(const SettingValue& value, std::size_t least);
double parse_seconds(const SettingValue& value);

/// Exactly as written.
std::string parse_text(const SettingValue& value);
std::string parse_host(const SettingValue& value);
/// May be empty.
std::string parse_username(const SettingValue& value);
/// An interface's name, or an IPv4 subnet as in "10.0.0.0/24".
std::string parse_network(const SettingValue& value);
/// "tcp://HOST:PORT", or empty.
std::string parse_address(const SettingValue& value);

/// The entries of a list, or of text with commas between them.
std::vector<SettingValue> parse_list(const SettingValue& value);

}  // namespace poseidon

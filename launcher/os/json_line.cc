#include "launcher/os/json_line.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "launcher/os/text.h"

namespace poseidon::launcher {
namespace {

constexpr std::string_view marker = "@poseidon ";

std::string encode(std::string_view value) {
  std::string word;
  for (const char c : value) {
    if (is_plain({&c, 1})) {
      word += c;
    } else {
      word += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return word;
}

std::string decode(std::string_view word) {
  std::string value;
  for (std::size_t at = 0; at < word.size(); ++at) {
    auto byte = static_cast<unsigned char>(word[at]);
    if (byte == '%' && at + 2 < word.size()) {
      std::from_chars(&word[at + 1], &word[at + 1] + 2, byte, 16);
      at += 2;
    }
    value += static_cast<char>(byte);
  }
  return value;
}

}  // namespace

Fields& Fields::add(std::string key, std::string value) {
  fields_.emplace_back(std::move(key), std::move(value));
  return *this;
}

Fields& Fields::add_each(const std::string& key, std::span<const std::string> values) {
  for (const std::string& value : values) add(key, value);
  return *this;
}

bool Fields::has(std::string_view key) const { return std::ranges::find(fields_, key, &Field::first) != fields_.end(); }

std::string Fields::text(std::string_view key) const {
  const auto field = std::ranges::find(fields_, key, &Field::first);
  return field != fields_.end() ? field->second : "";
}

std::int64_t Fields::number(std::string_view key) const { return to_integer(text(key)).value_or(0); }

std::vector<std::string> Fields::all(std::string_view key) const {
  std::vector<std::string> values;
  for (const auto& [name, value] : fields_) {
    if (name == key) values.push_back(value);
  }
  return values;
}

std::vector<std::string> Fields::words() const {
  std::vector<std::string> words;
  for (const auto& [key, value] : fields_) words.push_back(key + '=' + encode(value));
  return words;
}

void Fields::add_word(std::string_view word) {
  const std::size_t equals = word.find('=');
  if (equals != std::string_view::npos) add(std::string(word.substr(0, equals)), decode(word.substr(equals + 1)));
}

Fields Fields::from_words(std::span<const std::string> words) {
  Fields fields;
  for (const std::string& word : words) fields.add_word(word);
  return fields;
}

std::string Fields::line() const { return std::string(marker) + join(words(), " ") + '\n'; }

Fields Fields::from_line(std::string_view line) {
  const std::size_t start = line.find(marker);
  return start == std::string_view::npos ? Fields() : from_words(split(trim(line.substr(start)), ' '));
}

}  // namespace poseidon::launcher

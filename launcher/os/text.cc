#include "launcher/os/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace poseidon::launcher {

Words split(std::string_view text, char separator) {
  Words parts;
  for (std::size_t first = 0; first < text.size();) {
    const std::size_t end = std::min(text.find(separator, first), text.size());
    if (end > first) parts.emplace_back(text.substr(first, end - first));
    first = end + 1;
  }
  return parts;
}

Words words_of_name(std::string_view name) {
  std::string text = lowercase(name);
  const auto is_no_letter = [](char c) { return c < 'a' || c > 'z'; };
  std::ranges::replace_if(text, is_no_letter, ' ');
  return split(text, ' ');
}

Words take_whole_lines(std::string& text) {
  const std::size_t whole = text.rfind('\n') + 1;
  Words lines = split(std::string_view(text).substr(0, whole), '\n');
  text.erase(0, whole);
  return lines;
}

std::string join(std::span<const std::string> words, std::string_view separator) {
  return fmt::to_string(fmt::join(words, separator));
}

std::string some_of(const Words& names) {
  constexpr std::size_t most = 12;
  if (names.size() <= most) return join(names, ", ");
  return fmt::format("{} and {} more", join(std::span(names).first(most), ", "), names.size() - most);
}

std::string count_of(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string shell_quote(std::string_view word) {
  if (!word.empty() && is_plain(word)) return std::string(word);
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? R"('\'')" : std::string(1, c);
  return quoted + '\'';
}

std::string shell_line(const Words& words) {
  Words quoted;
  for (const std::string& word : words) quoted.push_back(shell_quote(word));
  return join(quoted, " ");
}

}  // namespace poseidon::launcher

// Lists of words: splitting, joining, and quoting them for a shell.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/settings/config_value.h"

namespace poseidon::launcher {

using Words = std::vector<std::string>;

inline void append(Words& words, const Words& more) { words.insert(words.end(), more.begin(), more.end()); }
inline bool is_among(const Words& words, std::string_view word) {
  return std::ranges::find(words, word) != words.end();
}

/// Empty parts are left out.
Words split(std::string_view text, char separator);
/// The runs of letters, in lower case: "HF_TOKEN2" has "hf" and "token".
Words words_of_name(std::string_view name);
/// Takes the lines that have their end out of `text`.
Words take_whole_lines(std::string& text);
std::string join(std::span<const std::string> words, std::string_view separator);
/// The first dozen, and how many more there are.
std::string some_of(const Words& names);
inline std::optional<std::int64_t> to_integer(std::string_view text) { return to_number<std::int64_t>(text); }

/// As in "1 worker" and "2 workers".
std::string count_of(std::size_t count, std::string_view noun);

/// Whether no shell, and neither ssh nor mpirun, gives a meaning to any of its characters.
inline bool is_plain(std::string_view text) { return is_alphanumeric(text, "_./:,+-=@"); }
std::string shell_quote(std::string_view word);
std::string shell_line(const Words& words);

}  // namespace poseidon::launcher

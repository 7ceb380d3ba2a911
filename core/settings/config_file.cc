#include "core/settings/config_file.h"

#include <fmt/format.h>
#include <poseidon/error.h>

#include <cerrno>
#include <fstream>
#include <system_error>

namespace poseidon {

std::string read_text_file(const std::string& path, std::string_view content) {
  constexpr std::size_t max_file_bytes = std::size_t{4} << 20;
  std::string text(max_file_bytes + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    throw Error(fmt::format("{}: cannot read the {}: {}", path, content, std::generic_category().message(errno)));
  }
  text.resize(file.gcount());
  // A failed copy leaves an empty file, which as TOML would pass for the defaults.
  if (text.empty()) throw Error(fmt::format("{}: the {} file is empty", path, content));
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw Error(fmt::format("{}: the file is in UTF-16; save it as UTF-8", path));
  }
  if (text.size() > max_file_bytes) {
    throw Error(fmt::format("{}: the file is over the limit of {} MiB for {}", path, max_file_bytes >> 20, content));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\r' && text[at + 1] != '\n') text[at] = '\n';
  }
  return text;
}

bool is_json_file(const std::string& path) { return lowercase(path).ends_with(".json"); }

std::vector<FileEntry> read_config_file(const std::string& path) {
  const std::string text = read_text_file(path);
  return is_json_file(path) ? parse_json_config(path, text) : parse_toml_config(path, text);
}

void refuse_structure(const std::string& path, const FileEntry& entry) {
  throw Error(fmt::format(
      "{}:{}: {} must be text, a number, a boolean or a list of quoted text; settings have no sections and no nesting",
      path, entry.line, excerpt(entry.key)));
}

}  // namespace poseidon

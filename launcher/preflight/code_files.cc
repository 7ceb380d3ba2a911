#include "launcher/preflight/code_files.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/sha.h>
#include <poseidon/error.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "core/settings/config_value.h"
#include "launcher/os/process.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;

/// A host's report is one line, and has to come within seconds.
constexpr std::size_t most_code_files = 4000;
constexpr std::uintmax_t largest_code_bytes = 16 << 20;

constexpr auto shell_extensions = std::to_array<std::string_view>({".sh", ".bash", ".zsh"});
constexpr auto settings_extensions = std::to_array<std::string_view>(
    {".toml", ".yaml", ".yml", ".json", ".jsonnet", ".cfg", ".conf", ".ini", ".gin", ".pbtxt", ".prototxt", ".ipynb"});
/// Each host may have its own of what a flag with one of these words names.
constexpr auto hosts_own_words = std::to_array<std::string_view>(
    {"o",     "out",     "output",  "outfile", "report",     "save",    "log",        "logfile",
     "trace", "result",  "results", "metrics", "stats",      "history", "checkpoint", "resume",
     "data",  "dataset", "shard",   "train",   "validation", "test"});

/// What a flag with one of these names is settings, whatever its extension.
constexpr auto settings_words = std::to_array<std::string_view>(
    {"config", "cfg", "conf", "settings", "params", "hparams", "args", "options", "flagfile", "recipe"});

bool is_small_file(const fs::path& path) {
  std::error_code error;
  return fs::is_regular_file(path, error) && fs::file_size(path, error) <= largest_code_bytes;
}

/// Empty if it cannot be read.
std::string start_of(const fs::path& path, std::size_t size_bytes) {
  std::string text(size_bytes, '\0');
  std::ifstream file(path, std::ios::binary);
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  return text;
}

std::string sha256_of(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

/// Roughly as a shell splits it. What only a shell could expand names no file, and so is passed over.
Words words_of_shell_text(std::string_view text) {
  Words words(1);
  char quote = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == quote || (quote == 0 && (c == '"' || c == '\''))) {
      quote = quote == 0 ? c : '\0';
    } else if (c == '\\' && quote != '\'') {
      if (++at < text.size() && text[at] != '\n') words.back() += text[at];
    } else if (quote == 0 && c == '#' && words.back().empty()) {
      at = std::min(text.find('\n', at), text.size());
    } else if (quote == 0 && c == '>') {
      words.insert(words.end(), {"--output", ""});
    } else if (quote == 0 && std::string_view(" \t\r\n;&|()<").find(c) != std::string_view::npos) {
      words.emplace_back();
    } else {
      words.back() += c;
    }
  }
  std::erase(words, "");
  return words;
}

bool holds_settings(const fs::path& file, std::string_view flag) {
  const Words words = words_of_name(flag);
  if (std::ranges::find_first_of(words, settings_words) != words.end()) return true;
  return std::ranges::count(settings_extensions, lowercase(file.extension().native())) > 0 &&
         std::ranges::find_first_of(words, hosts_own_words) == words.end();
}

/// As pip's and pyenv's wrappers are, which each host's installer writes in its own way.
bool is_installed_program(const fs::path& word) {
  const fs::path folder = word.parent_path().filename();
  return (!word.has_extension() || word.filename().native().starts_with("python")) && word.is_absolute() &&
         (folder == "bin" || folder == "shims");
}

class CodeSearch {
 public:
  CodeSearch(const Workload& workload, const Environment& environment)
      : environment_(environment), folder_(workload.folder) {
    Words words = workload.quoted ? words_of_shell_text(workload.command.front()) : workload.command;
    if (!words.empty() && words[0].find('/') == std::string::npos && fs::path(words[0]).has_extension()) {
      words[0] = find_program(words[0], value_of(environment, "PATH")).value_or(words[0]);
    }
    read_command(words, folder_);
  }

  CodeFiles found;

 private:
  /// Where a top-level module may be, in order.
  using Roots = std::vector<fs::path>;

  void read_command(const Words& words, fs::path folder) {
    std::string python;
    for (std::size_t at = 0; at < words.size(); ++at) {
      const std::string& word = words[at];
      const std::string before = at > 0 ? words[at - 1] : "";
      const bool follows_flag = before.starts_with('-') && before.find('=') == std::string::npos;
      const std::size_t equals = word.find('=');
      if (fs::path(word).filename().native().starts_with("python")) python = word;
      if (before == "cd") {
        folder /= word;
      } else if (before == "-m" || before == "--module") {
        read_main_module(word, python, folder);
      } else if (follows_flag && !before.starts_with("--") && before.ends_with('c') &&
                 word.find(' ') != std::string::npos) {
        read_command(words_of_shell_text(word), folder);
        for (const std::string& module : imports_of(word)) read_module(module, roots_from(folder));
      } else if (word.starts_with('@')) {  // argparse reads more arguments from that file.
        read_named(word.substr(1), "args", folder);
      } else if ((before == "source" || before == ".") && (word.starts_with('/') || word.starts_with('~'))) {
        continue;  // As conda.sh does, it sets up the host's own software.
      } else if (equals != std::string::npos) {
        read_named(word.substr(equals + 1), word.substr(0, equals), folder);
      } else {
        read_named(word, follows_flag ? before : "", folder);
      }
    }
  }

  void read_named(const std::string& word, const std::string& flag, const fs::path& folder) {
    const fs::path path = (folder / expand_home(word)).lexically_normal();
    if (!is_small_file(path) || is_installed_program(word)) return;
    const std::string extension = lowercase(path.extension().native());
    const std::string start = start_of(path, 256);
    const std::string interpreter = start.starts_with("#!") ? start.substr(0, start.find('\n')) : "";
    const bool is_python = extension == ".py" || interpreter.find("python") != std::string::npos;
    const bool is_script = is_python || !interpreter.empty() || std::ranges::count(shell_extensions, extension) > 0;
    if (!is_script && !holds_settings(path, flag)) return;

    // Tasks may have their copies of the script in different places.
    const bool is_first = is_script && found.script.empty();
    const std::string name = is_first ? path.filename() : fs::path(word).lexically_normal();
    if (is_first) found.script = name;
    const std::string text = read_once(path, name);
    if (is_python) {
      const Roots roots = roots_from(fs::canonical(path).parent_path(), folder);
      for (const std::string& module : imports_of(text)) read_module(module, roots);
    } else if (is_script) {
      read_command(words_of_shell_text(text), folder);
    }
  }

  void read_main_module(const std::string& module, const std::string& python, const fs::path& folder) {
    const std::string package = module.substr(0, module.find('.'));
    Roots roots = roots_from(folder);
    if (!python.empty() && !root_of(package, roots)) find_installed(package, python);
    read_module(module + ".__main__", roots);
  }

  /// Only the interpreter knows where its packages are.
  void find_installed(const std::string& package, const std::string& python) try {
    constexpr const char* question =
        "import importlib.util, sys; s = importlib.util.find_spec(sys.argv[1]); "
        "print('\\n@' + [*(s.submodule_search_locations or []), s.origin][0])";
    const std::string answer = output_of({python, "-c", question, package}, environment_);
    const std::size_t first = answer.rfind("@/") + 1;
    if (first > 0) installed_[package] = fs::path(split(answer.substr(first), '\n').front()).parent_path();
  } catch (const Error&) {
    return;  // It has no such package, and will say so itself.
  }

  /// A script may add the current folder to its `sys.path`, so that comes last.
  [[nodiscard]] Roots roots_from(const fs::path& first, const fs::path& last = {}) const {
    Roots roots{first};
    for (const std::string& entry : split(value_of(environment_, "PYTHONPATH"), ':')) roots.push_back(folder_ / entry);
    if (!last.empty()) roots.push_back(last);
    return roots;
  }

  [[nodiscard]] std::optional<fs::path> root_of(const std::string& package, const Roots& roots) const {
    if (const auto installed = installed_.find(package); installed != installed_.end()) return installed->second;
    for (const fs::path& root : roots) {
      std::error_code ignored;
      if (is_small_file(root / (package + ".py")) || fs::is_directory(root / package, ignored)) return root;
    }
    return std::nullopt;
  }

  /// With each package on the way to it.
  void read_module(const std::string& module, const Roots& roots) {
    const Words parts = split(module, '.');
    const std::optional<fs::path> root = parts.empty() ? std::nullopt : root_of(parts.front(), roots);
    if (!root || module.starts_with('.')) return;
    for (std::size_t count = 1; count <= parts.size(); ++count) {
      const std::string stem = join(std::span(parts).first(count), "/");
      const bool is_package = is_small_file(*root / stem / "__init__.py");
      const std::string name = stem + (is_package ? "/__init__.py" : ".py");
      const std::size_t depth = is_package ? count : count - 1;
      for (const std::string& imported : imports_of(read_once(*root / name, name))) {
        const std::size_t dots = std::min(imported.find_first_not_of('.'), imported.size());
        if (dots > depth) continue;
        const std::string base = dots == 0 ? "" : join(std::span(parts).first(depth - dots + 1), ".") + '.';
        read_module(base + imported.substr(dots), roots);
      }
    }
  }

  /// The file's text, the first time that it is asked for.
  std::string read_once(const fs::path& path, const std::string& name) {
    if (found.digests.size() == most_code_files || found.digests.contains(name) || !is_small_file(path)) return "";
    std::string text = start_of(path, fs::file_size(path));
    // An installer writes the host's own path of Python in the first line.
    found.digests[name] = sha256_of(text.substr(text.starts_with("#!") ? std::min(text.find('\n'), text.size()) : 0));
    return text;
  }

  const Environment& environment_;
  fs::path folder_;
  std::map<std::string, fs::path> installed_;
};

}  // namespace

CodeFiles find_code_files(const Workload& workload, const Environment& environment) {
  return CodeSearch(workload, environment).found;
}

}  // namespace poseidon::launcher

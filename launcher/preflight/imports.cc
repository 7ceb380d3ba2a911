// Reads the import statements of Python source.
#include <algorithm>

#include "launcher/preflight/code_files.h"

namespace poseidon::launcher {
namespace {

/// The place after the string literal that starts at `at`.
std::size_t end_of_literal(std::string_view source, std::size_t at) {
  const std::string triple(3, source[at]);
  const std::string_view quote = source.substr(at, source.substr(at).starts_with(triple) ? 3 : 1);
  for (at += quote.size(); at < source.size(); at += source[at] == '\\' ? 2 : 1) {
    if (source.substr(at).starts_with(quote)) return at + quote.size();
    if (source[at] == '\n' && quote.size() == 1) break;
  }
  return at;
}

/// One statement a line, without comments, literals and parentheses, and with each comma a word of its own.
std::string statements_of(std::string_view source) {
  std::string text;
  int depth = 0;
  for (std::size_t at = 0; at < source.size();) {
    const char c = source[at];
    if (c == '"' || c == '\'') {
      at = end_of_literal(source, at);
    } else if (c == '#') {
      at = source.find('\n', at);
    } else if (c == '\\') {
      at = std::min(source.find('\n', at), source.size()) + 1;
      text += ' ';
    } else {
      depth = std::max(depth + int{c == '('} - int{c == ')'}, 0);
      const bool ends = c == '\n' || c == ';' || c == ':';
      const bool parts = ends || c == '(' || c == ')' || c == '\t' || c == '\r';
      text += c == ',' ? " , " : ends && depth == 0 ? "\n" : std::string(1, parts ? ' ' : c);
      ++at;
    }
  }
  return text;
}

}  // namespace

Words imports_of(std::string_view source) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  if (source.starts_with(byte_order_mark)) source.remove_prefix(byte_order_mark.size());
  Words modules;
  for (const std::string& statement : split(statements_of(source), '\n')) {
    const Words words = split(statement, ' ');
    const bool has_from = words.size() > 2 && words[0] == "from";
    const std::size_t import_at = has_from ? 2 : 0;
    if (words.empty() || words[import_at] != "import") continue;
    if (has_from) modules.push_back(words[1]);
    const std::string prefix = !has_from ? "" : words[1].ends_with('.') ? words[1] : words[1] + '.';
    for (std::size_t at = import_at + 1; at < words.size(); ++at) {
      if (at == import_at + 1 || words[at - 1] == ",") modules.push_back(prefix + words[at]);
    }
  }
  return modules;
}

}  // namespace poseidon::launcher

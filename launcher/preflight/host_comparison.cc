#include "launcher/preflight/host_comparison.h"

#include <fmt/core.h>

#include <set>

#include "launcher/os/variables.h"

namespace poseidon::launcher {

std::string HostComparison::compare_code(const std::string& host, const CodeFiles& code) {
  if (script_.empty()) script_ = code.script;
  Words names;
  std::string other;
  for (const auto& [name, digest] : code.digests) {
    const Copy& first = files_.try_emplace(name, Copy{host, digest}).first->second;
    if (first.digest == digest) continue;
    names.push_back(shell_quote(name));
    other = first.host;
  }
  if (names.empty()) return "";
  return fmt::format("its {} {} from {} on {}; copy the same version to every host", some_of(names),
                     names.size() == 1 ? "differs" : "differ", names.size() == 1 ? "that" : "those", other);
}

std::string HostComparison::find_missing_script(const CodeFiles& code) const {
  if (script_.empty() || code.digests.contains(script_)) return "";
  return fmt::format("the script {} is missing, which {} has; copy it to every host", shell_quote(script_),
                     files_.at(script_).host);
}

Words HostComparison::compare_variables(const Environment& variables) {
  if (!variables_) variables_ = variables;
  std::set<std::string> names;
  for (const Environment* side : {&variables, &std::as_const(*variables_)}) {
    for (const auto& variable : *side) {
      const std::string mine = value_of(variables, variable.first);
      const std::string firsts = value_of(*variables_, variable.first);
      // Where a cache lies changes no result.
      if (mine != firsts && !mine.starts_with('/') && !firsts.starts_with('/')) names.insert(variable.first);
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace poseidon::launcher

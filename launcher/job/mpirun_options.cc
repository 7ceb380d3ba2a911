#include "launcher/job/mpirun_options.h"

#include <fmt/core.h>

#include <algorithm>

namespace poseidon::launcher {
namespace {

void check_allowed(const std::string& word, std::string_view name) {
  if (word == ":" || is_among({"n", "np", "c", "N", "H", "host", "hostfile", "machinefile", "map-by", "rank-by",
                               "rankfile", "rf", "npernode", "pernode", "nolocal", "app"},
                              name)) {
    throw Error(fmt::format("--mpirun_args: {} places ranks, which psd_run does by its host lists or by -n", word));
  }
  if (is_among({"merge-stderr-to-stdout", "xml", "output", "output-filename"}, name)) {
    throw Error(fmt::format("--mpirun_args: {} redirects the output that psd_run reads; the logs are under -o", word));
  }
}

/// Returns whether the parameter is mpirun's alone.
bool note_parameter(MpirunOptions& options, const std::string& name, const std::string& value) {
  if (is_among({"plm_rsh_agent", "plm_ssh_agent"}, name) && !trim(value).empty()) {
    options.ssh = split(value, ' ');
  } else if (is_among({"plm_rsh_args", "plm_ssh_args"}, name)) {
    options.ssh_options = split(value, ' ');
  } else {
    if (name.ends_with("if_include")) append(options.networks, split(value, ','));
    options.given.insert(name);
    return true;
  }
  return false;
}

}  // namespace

MpirunOptions read_mpirun_options(const Words& words, const Environment& environment) {
  MpirunOptions options;
  for (const auto& [name, value] : environment) {
    for (const std::string_view prefix : {"OMPI_MCA_", "PRTE_MCA_"}) {
      if (name.starts_with(prefix)) note_parameter(options, name.substr(prefix.size()), value);
    }
  }
  for (std::size_t at = 0; at < words.size(); ++at) {
    const std::string& word = words[at];
    const std::size_t dashes = std::min(word.find_first_not_of('-'), word.size());
    const std::string name = dashes == 0 ? "" : word.substr(dashes, word.find('=') - dashes);
    check_allowed(word, name);
    if (word == "-x" && at + 1 < words.size()) {
      options.variables.push_back(words[++at]);
      continue;
    }
    if (!is_among({"mca", "gmca", "omca", "prtemca"}, name)) {
      options.given.insert(name);
      options.words.push_back(word);
      continue;
    }
    if (at + 2 >= words.size()) throw Error(fmt::format("--mpirun_args: {} needs a name and a value", word));
    if (note_parameter(options, words[at + 1], words[at + 2]))
      append(options.words, {word, words[at + 1], words[at + 2]});
    at += 2;
  }
  return options;
}

}  // namespace poseidon::launcher

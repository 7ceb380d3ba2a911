// Schedulers that hand one launcher its hosts. Each source gives one host a rank.
#include <fmt/core.h>

#include <sstream>

#include "core/settings/config_file.h"
#include "launcher/describe/sources.h"
#include "launcher/job/cluster.h"
#include "launcher/os/process.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

void add_ranks(Words& hosts, const std::string& host, std::int64_t count) {
  if (count > static_cast<std::int64_t>(max_ranks - hosts.size())) {
    throw Error(fmt::format("there are more than {} ranks, which is the limit", max_ranks));
  }
  hosts.insert(hosts.end(), count, host);
}

void read_host_line(const std::string& line, Words& hosts) {
  std::istringstream words(line.substr(0, line.find('#')));
  std::string host;
  if (!(words >> host)) return;
  std::optional<std::int64_t> slots;
  for (std::string word; words >> word;) {
    const bool is_limit = word.starts_with("max_slots=") || word.starts_with("max-slots=");
    const std::int64_t count = to_integer(word.substr(word.find('=') + 1)).value_or(-1);
    if (count < 0 || !(is_limit || word.starts_with("slots=")))
      throw Error(fmt::format("expected slots=COUNT after the host, but found {}", excerpt(word)));
    if (!is_limit || !slots) slots = count;  // As in Open MPI, a limit alone is the count too.
  }
  add_ranks(hosts, parse_host({.text = host}), slots.value_or(1));
}

/// `counts` is as in "2(x3),1".
Words repeat_by_slurms_counts(const Words& nodes, std::string_view counts) {
  const auto refuse = [&] {
    return Error(
        fmt::format("SLURM_TASKS_PER_NODE is {}, which does not fit the allocation's {}; run psd_run in sbatch or "
                    "salloc, without srun",
                    excerpt(counts), count_of(nodes.size(), "node")));
  };
  Words hosts;
  auto node = nodes.begin();
  for (const std::string& entry : split(counts, ',')) {
    const std::size_t mark = entry.ends_with(')') ? entry.find("(x") : std::string::npos;
    const std::int64_t tasks = to_integer(entry.substr(0, mark)).value_or(-1);
    std::int64_t times =
        mark == std::string::npos ? 1 : to_integer(entry.substr(mark + 2, entry.size() - mark - 3)).value_or(0);
    if (tasks < 0 || times < 1 || times > nodes.end() - node) throw refuse();
    for (; times > 0; --times) add_ranks(hosts, *node++, tasks);
  }
  if (node != nodes.end()) throw refuse();
  return hosts;
}

}  // namespace

Words slurm_hosts(const Environment& environment) {
  if (const auto copies = to_integer(value_of(environment, "SLURM_STEP_NUM_TASKS")); copies > 1) {
    throw Error(
        fmt::format("this is one of srun's {} tasks, but psd_run starts the job's tasks itself; leave out srun, and "
                    "run it in sbatch or salloc",
                    *copies));
  }
  const std::string nodes =
      output_of({"scontrol", "show", "hostnames", environment.at("SLURM_JOB_NODELIST")}, environment);
  return repeat_by_slurms_counts(split(nodes, '\n'), value_of(environment, "SLURM_TASKS_PER_NODE"));
}

Words read_hostfile(const std::string& path) {
  std::istringstream text(read_text_file(path, "hosts"));
  Words hosts;
  int number = 1;
  for (std::string line; std::getline(text, line); ++number) {
    try {
      read_host_line(line, hosts);
    } catch (const Error& error) {
      throw Error(fmt::format("{}:{}: {}", path, number, error.what()));
    }
  }
  if (hosts.empty()) throw Error(path + ": it lists no host");
  return hosts;
}

}  // namespace poseidon::launcher

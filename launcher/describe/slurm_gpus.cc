#include "launcher/describe/slurm_gpus.h"

#include <algorithm>
#include <array>

#include "launcher/os/process.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

constexpr auto gpu_counts_variables = std::to_array<std::string_view>(
    {"SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_NTASKS_PER_GPU"});
constexpr auto other_gpu_variables = std::to_array<std::string_view>(
    {"SLURM_GPUS_PER_NODE", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"});

/// As in "gpu:a100:2(IDX:0,2),gpu:v100:1(IDX:3)".
int gpus_in(std::string_view resources) {
  int count = 0;
  for (const std::string& resource : split(resources, ',')) {
    const std::string name = resource.substr(0, resource.find('('));
    if (name.starts_with("gpu:")) count += to_number<int>(name.substr(name.rfind(':') + 1)).value_or(0);
  }
  return count;
}

}  // namespace

Environment slurm_gpu_options(Environment environment) {
  std::erase_if(environment, [](const auto& variable) {
    return std::ranges::count(gpu_counts_variables, variable.first) == 0 &&
           std::ranges::count(other_gpu_variables, variable.first) == 0;
  });
  return environment;
}

std::map<std::string, int> slurm_gpus(const Environment& environment) {
  const auto is_set = [&](std::string_view name) { return environment.contains(std::string(name)); };
  if (std::ranges::none_of(gpu_counts_variables, is_set) &&
      value_of(environment, "SLURM_TRES_PER_TASK").find("gpu") == std::string::npos) {
    return {};
  }
  const std::string job = value_of(environment, "SLURM_JOB_ID");
  std::map<std::string, int> gpus;
  bool is_this_job = false;  // One task of an array has the array's number, which shows all of them.
  for (const std::string& line : split(output_of({"scontrol", "--details", "show", "job", job}, environment), '\n')) {
    if (line.starts_with("JobId=")) is_this_job = line.starts_with("JobId=" + job + ' ');
    // As in "Nodes=node[0-1] CPU_IDs=0-3 Mem=0 GRES=gpu:2(IDX:0-1)".
    const Words words = split(line, ' ');
    if (!is_this_job || words.empty() || !words.front().starts_with("Nodes=") || !words.back().starts_with("GRES="))
      continue;
    const auto value = [](const std::string& word) { return word.substr(word.find('=') + 1); };
    const std::string nodes = output_of({"scontrol", "show", "hostnames", value(words.front())}, environment);
    for (const std::string& node : split(nodes, '\n')) gpus[node] = gpus_in(value(words.back()));
  }
  return gpus;
}

}  // namespace poseidon::launcher

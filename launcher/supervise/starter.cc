#include "launcher/supervise/starter.h"

#include <unistd.h>

#include "launcher/describe/slurm_gpus.h"
#include "launcher/describe/sources.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/preflight.h"

namespace poseidon::launcher {
namespace {

HttpTokens readers_tokens(const std::string& token, const std::string& key) {
  HttpTokens readers{{read_token_of(token)}, token};
  if (token != key) readers.from_anywhere.push_back(token);
  return readers;
}

}  // namespace

Environment environment_to_launch(const JobSpec& job, const Environment& inherited) {
  Environment environment = without_settings(inherited);
  environment.erase(hostfile_variable);
  environment[variable_of("pem_file")] = job.login.pem_file;
  if (!job.rendezvous) environment.erase(token_variable);
  if (job.login.by != Login::By::slurm) return environment;
  environment["SLURM_EXPORT_ENV"] = "ALL";  // After `sbatch --export`, srun would drop what the script has set.
  for (const auto& option : slurm_gpu_options(inherited)) environment.erase(option.first);
  // srun would send these in clear. The ranks that may have them get them from psd_run.
  std::erase_if(environment, [&](const auto& variable) {
    return job.withheld.contains(variable.first) ||
           (job.forwarded.contains(variable.first) && is_credential(variable.first, variable.second));
  });
  return environment;
}

Starter::Starter(const JobSpec& job, const Environment& inherited, const RunLog& log)
    : log_(log),
      token_(job_token(value_of(inherited, token_variable))),
      key_(value_of(inherited, token_variable).empty() || job.rendezvous ? token_ : job_token("")),
      environment_(environment_to_launch(job, inherited)),
      master_(readers_tokens(token_, key_), folder_, log) {
  folder_.publish({});  // So that it is removed if psd_run is killed.
}

void Starter::open_master_here(JobSpec job) {
  if (job.cluster.master != this_host || !job.has_master_ip) job.master.host = JobSpec().master.host;
  job.cluster.master = this_host;
  master_.place(job, environment_);
}

JobSpec Starter::check(JobSpec job) {
  job.workload.logs = make_new_log_folder(job.out);
  try {
    if (job.config.ship) shipper_.ship(job, environment_, log_);
    return preflight(job, environment_, log_);
  } catch (const Error&) {
    rmdir(job.workload.logs.c_str());
    throw;
  }
}

std::unique_ptr<Attempt> Starter::start(JobSpec checked) {
  checked.master = master_.place(checked, environment_);
  Environment environment = environment_;
  environment[token_variable] = key_;
  return std::make_unique<Attempt>(std::move(checked), environment, folder_, master_, log_);
}

}  // namespace poseidon::launcher

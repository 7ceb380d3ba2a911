// `psd_run --status`: finds a running job, and asks its master.
#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "launcher/master/http.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/text.h"
#include "launcher/os/token.h"

namespace poseidon::launcher {

RunningJob find_job(const std::string& master_address, const std::string& token) {
  std::vector<RunningJob> jobs = running_jobs();
  std::erase_if(jobs, [](const RunningJob& job) { return job.master_address.empty(); });  // It has not started yet.
  if (!master_address.empty()) {
    const auto job = std::ranges::find(jobs, master_address, &RunningJob::master_address);
    if (job != jobs.end()) return *job;
    if (!token.empty()) return {master_address, "", read_token_of(job_token(token))};
    throw Error(fmt::format("no job of yours on this host has its master at {}; for another, set POSEIDON_TOKEN",
                            master_address));
  }
  const std::string here = std::filesystem::current_path().string();
  const auto is_elsewhere = [&](const RunningJob& job) { return job.folder != here; };
  if (!std::ranges::all_of(jobs, is_elsewhere)) std::erase_if(jobs, is_elsewhere);
  if (jobs.empty()) throw Error("no job of yours is running that was started on this host, with this TMPDIR");
  if (jobs.size() == 1) return jobs.front();
  std::string choices;
  for (const RunningJob& job : jobs) {
    choices += fmt::format("\n  --master_address {}    (started in {})", job.master_address, shell_quote(job.folder));
  }
  throw Error(fmt::format("{} jobs are running; choose one:{}", jobs.size(), choices));
}

std::string job_status(const std::string& format, const std::string& master_address, const std::string& token) {
  if (format == "token" && !token.empty()) return read_token_of(job_token(token)) + '\n';
  const RunningJob job = find_job(master_address, token);
  if (format == "token") return job.token + '\n';
  const char* const path = format == "json" ? "/status" : format == "prometheus" ? "/metrics" : "/";
  const HttpResponse response = ask_master(Endpoint::parse(job.master_address), job.token, path);
  if (response.status == 200) return response.body;
  // If the token is the job's own, another job's master has taken the port.
  if (response.status == 401 && job.folder.empty()) {
    throw Error(fmt::format("the master at {} has another token", job.master_address));
  }
  if (response.status != 0 && response.status != 401)
    throw Error(fmt::format("{} answers with HTTP status {}", job.master_address, response.status));
  throw Error(fmt::format("the master at {} does not answer; the job may be training without it", job.master_address));
}

}  // namespace poseidon::launcher

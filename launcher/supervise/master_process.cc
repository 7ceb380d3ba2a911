#include "launcher/supervise/master_process.h"

#include <fmt/core.h>

#include <array>

namespace poseidon::launcher {

MasterProcess::MasterProcess(const JobSpec& job, const HttpTokens& tokens, const Environment& environment)
    : command_(job.login, job.cluster.master, job.own_program({"ps_master"}), environment) {
  command_.send({{"tokens", tokens},
                 {"address", job.master},
                 {"launcher", job.launcher},
                 {"logs", job.workload.logs},
                 {"workers", job.cluster.count(Role::worker)},
                 {"servers", job.cluster.count(Role::server)},
                 {"timeout_s", job.config.timeout_s}});
  RemoteCommand::await_answers(std::array{&command_});
  if (port() == 0)
    throw Error(fmt::format("the master did not start on {}: {}", job.cluster.master, command_.explain_silence()));
}

void MasterProcess::stop() {
  Child& child = command_.child();
  child.input = {};
  if (!child.exit()) wait_readable(child.descriptor(), 1);
}

}  // namespace poseidon::launcher

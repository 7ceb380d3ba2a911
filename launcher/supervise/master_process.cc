#include "launcher/supervise/master_process.h"

#include <fmt/core.h>

#include <array>
#include <cmath>

namespace poseidon::launcher {
namespace {

Words master_argv(const Job& job) {
  Words argv = program_lookup(job.program_folder, job.workload, job.forwarded);
  argv.emplace_back("ps_master");
  return argv;
}

}  // namespace

MasterProcess::MasterProcess(const Job& job, const JobTokens& tokens, const Environment& environment)
    : dialogue_(job.login, job.cluster.master, master_argv(job), environment) {
  Fields order{{"key", tokens.key},
               {"token", tokens.token},
               {"reader", read_token_of(tokens.token)},
               {"address", job.master.address()},
               {"logs", job.workload.logs},
               {"workers", std::to_string(job.cluster.count(Role::worker))},
               {"servers", std::to_string(job.cluster.count(Role::server))},
               {"timeout", std::to_string(std::lround(job.config.timeout_s))}};
  if (tokens.token != tokens.key) order.add("reader", tokens.token);
  dialogue_.tell(order);
  Dialogue::await_answers(std::array{&dialogue_});
  if (port() == 0)
    throw Error(fmt::format("the master did not start on {}: {}", dialogue_.host(), dialogue_.explain_silence()));
}

std::optional<Exit> MasterProcess::tend() {
  if (lost_ || seconds_since(last_word_) < 1) return std::nullopt;
  last_word_ = Clock::now();
  dialogue_.tell({});
  const std::optional<Exit> exit = dialogue_.child().exit();
  lost_ = exit.has_value();
  return exit;
}

void MasterProcess::stop() {
  Child& child = dialogue_.child();
  child.input = {};
  if (!child.exit()) wait_readable(child.descriptor(), 1);
}

}  // namespace poseidon::launcher

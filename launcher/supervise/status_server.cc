#include "launcher/supervise/status_server.h"

#include <fmt/core.h>

namespace poseidon::launcher {

Endpoint StatusServer::place(const JobSpec& job, const Environment& environment) {
  const bool has_address = job.master.host == address_.host || !is_outer_ipv4(job.master.host);
  if (master_ && !master_->exit() && master_->listed_name() == job.cluster.master && has_address) return address_;
  const Json attempt = attempt_;
  close();
  RemoteCommand& master = master_.emplace(job.login, job.cluster.master, job.own_program({"ps_master"}), environment);
  master.send({{"tokens", tokens_}, {"address", job.master}, {"timeout_s", job.config.timeout_s}});
  RemoteCommand::await_answers(std::array{&master});
  if (master.answer().empty()) {
    const std::string cause = master.explain_silence();
    master_.reset();
    throw Error(fmt::format("the master did not start on {}: {}", job.cluster.master, cause));
  }
  address_ = {job.master.host, master.answer().at("port")};
  started_in_ = job.workload.folder;
  if (!(attempt_ = attempt).is_null()) send(attempt_);
  if (!attempt_.is_null() || job.workload.logs.empty()) publish();
  return address_;
}

void StatusServer::show_attempt(const JobSpec& job) {
  attempt_ = {{"attempt",
               {{"launcher", job.launcher},
                {"logs", job.workload.logs},
                {"workers", job.cluster.count(Role::worker)},
                {"servers", job.cluster.count(Role::server)}}}};
  send(attempt_);
  publish();
}

void StatusServer::publish() const {
  folder_.publish({address_.address(), started_in_, tokens_.from_anywhere.front()});
}

void StatusServer::show_membership(const Membership& membership, bool is_stopping) {
  if (!master_) return;
  if (const std::optional<Exit> lost = master_->exit()) {
    if (!is_stopping)
      log_.say(fmt::format("warning: ps_master {}. Training goes on, but --status gets no answer", lost->describe()));
    return master_.reset();
  }
  // The master also takes it for a sign of life.
  const Json message{{"membership", membership}};
  if (std::exchange(membership_, message) == message && seconds_since(membership_sent_) < 1) return;
  membership_sent_ = Clock::now();
  send(message);
}

void StatusServer::close() {
  if (master_) master_->close();
  master_.reset();
  attempt_ = membership_ = {};
}

void StatusServer::send(const Json& message) {
  if (master_) master_->send(message);
}

}  // namespace poseidon::launcher

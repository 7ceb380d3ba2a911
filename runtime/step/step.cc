#include "runtime/step/step.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "runtime/job/job.h"
#include "runtime/step/adapter.h"

namespace poseidon {
namespace {

/// An Answer as it travels.
struct Reply {
  int stage = end_of_backward;
  std::string note;
  bool has_count = false;
  bool has_raised = false;
  bool allows_updates = false;
  std::map<int, StepReport> reports;

  static auto fields(auto& self) {
    return std::tie(self.stage, self.note, self.has_count, self.has_raised, self.allows_updates, self.reports);
  }
};

class Step {
 public:
  Step(Job& job, const std::string& call, const Answer& answer, const std::function<Replica*(int)>& find)
      : job_(job),
        call_(call),
        answer_(answer),
        find_(find),
        takes_part_(answer.stage == end_of_backward && !answer.has_raised) {}

  RollCall run() {
    for (const int number : answer_.models) models_[number] = find_(number);
    call_roll(answer_.samples.value_or(1));
    RollCall result;
    for (int worker = 0; const Reply& reply : replies_) {
      result.stages.push_back(reply.stage);
      result.notes.push_back(reply.note);
      if (reply.stage == end_of_backward) trainers_.push_back(worker);
      ++worker;
    }
    if (std::ranges::min(result.stages) != end_of_backward) return result;

    join_the_others_models();
    result.refusal = refusal();
    for (const auto& [number, replica] : models_) {
      if (!result.refusal) average(number, *replica);
      replica->end_step(!result.refusal);
      result.models.push_back(number);
    }
    if (result.refusal || trainers_.size() < replies_.size()) return result;
    job_.compression().end_step(std::ranges::all_of(replies_, &Reply::allows_updates));
    for (const auto& [number, replica] : models_) replica->follow_compression();
    return result;
  }

 private:
  void call_roll(std::int64_t samples) {
    Reply mine{answer_.stage,      answer_.note,           answer_.samples.has_value(),
               answer_.has_raised, answer_.allows_updates, {}};
    for (const auto& [number, replica] : models_) mine.reports[number] = replica->report(samples, takes_part_);
    replies_ = job_.collectives().allgather_values(call_, mine);
  }

  /// A worker has not reported on a model that only others have reached. Only then is the roll called again.
  void join_the_others_models() {
    for (const Reply& reply : replies_) {
      for (const auto& [number, report] : reply.reports) {
        if (!models_.contains(number)) models_[number] = find_(number);
      }
    }
    if (std::ranges::all_of(replies_, [&](const Reply& reply) { return reply.reports.size() == models_.size(); }))
      return;
    const bool counts_as_one = answer_.counts_when_idle && !first_trainer(/*with_count=*/true);
    call_roll(answer_.stage == end_of_backward ? answer_.samples.value_or(1) : std::int64_t{counts_as_one});
  }

  [[nodiscard]] std::optional<int> first_trainer(bool with_count) const {
    const auto found = std::ranges::find(trainers_, with_count, [&](int worker) { return replies_[worker].has_count; });
    return found == trainers_.end() ? std::nullopt : std::optional(*found);
  }

  [[nodiscard]] std::optional<std::string> refusal() const {
    for (const int worker : trainers_) {
      if (replies_[worker].has_raised)
        return fmt::format("backward raised on {}, so this one has no result", job_.worker_name(worker));
    }
    const std::optional<int> with_count = first_trainer(true);
    const std::optional<int> without_count = first_trainer(false);
    if (with_count && without_count) {
      return fmt::format(
          "{} has stated its count of samples, but {} has not. Call set_samples on every worker, or on none",
          job_.worker_name(*with_count), job_.worker_name(*without_count));
    }
    for (const auto& [number, replica] : models_) {
      std::vector<std::string> notes;
      for (const Reply& reply : replies_) notes.push_back(reply.reports.at(number).note);
      if (std::optional<std::string> reason = replica->check(notes, trainers_)) return reason;
    }
    return std::nullopt;
  }

  void average(int number, Replica& replica) const {
    std::vector<const StepReport*> reports;
    for (const int worker : trainers_) reports.push_back(&replies_[worker].reports.at(number));
    if (std::ranges::all_of(replies_, [&](const Reply& reply) { return reply.reports.at(number).has_buffers; })) {
      replica.buffers().start_keeping(trainers_.front());
    } else {
      replica.buffers().forget_kept();
    }
    replica.exchange(reports, takes_part_);
    // A worker without data has missed updates, so its weights are known to differ.
    if (reports.size() < replies_.size() || std::ranges::none_of(reports, &StepReport::starts_step)) return;
    const auto differs = [&](const StepReport* report) { return report->sample != reports.front()->sample; };
    replica.check_weights(std::ranges::any_of(reports, differs));
  }

  Job& job_;
  const std::string& call_;
  const Answer& answer_;
  const std::function<Replica*(int)>& find_;
  bool takes_part_;
  std::map<int, Replica*> models_;
  std::vector<Reply> replies_;
  std::vector<int> trainers_;
};

}  // namespace

RollCall answer_roll_call(Session& session, const std::string& call, const Answer& answer,
                          const std::function<Replica*(int)>& find) {
  return Step(Adapter::job_of(session), call, answer, find).run();
}

}  // namespace poseidon

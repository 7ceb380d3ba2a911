#include "worker/checkpoints.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstdio>

#include "worker/base/fail.h"

namespace worker {
namespace {

std::map<std::string, std::string> facts_of(const Options& options, const Architecture& architecture,
                                            const Samples& samples) {
  std::map<std::string, std::string> facts{
      {"--seed", std::to_string(options.seed)},
      {"the training set", fmt::format("{} images with checksum {:08x}", samples.count(), samples.checksum())}};
  for (std::size_t i = 0; i < architecture.layers.size(); ++i) {
    facts[fmt::format("layer {}", i)] = architecture.layers[i].spec.text;
  }
  return facts;
}

constexpr const char* batches_note = "combined_batches";

std::string velocity_name(const Variable& variable) { return "velocity/" + variable.name; }

void restore(const poseidon::ConstTensor& saved, const Buffer& values) {
  std::copy_n(static_cast<const float*>(saved.data), values.size(), values.data());
}

void warn(std::string_view text) { fmt::print(stderr, "poseidon: warning: {}\n", text); }

}  // namespace

Checkpoints::Checkpoints(poseidon::Session& session, const Options& options, const Architecture& architecture,
                         const Samples& samples, const Network& network)
    : session_(session), options_(options), network_(network) {
  if (!options.checkpoint_dir.empty()) {
    folder_.emplace(session, options.checkpoint_dir, facts_of(options, architecture, samples), options.checkpoint_keep);
    if (const std::optional<poseidon::Checkpoint> saved = folder_->resume(describe({}).model)) resume(*saved);
    folder_->reserve(2 * architecture.parameter_count * sizeof(float));
  }
  // Under staleness, a step is one worker's.
  const std::int64_t batch = options.batch * (session.is_asynchronous() ? 1 : session.size());
  const std::int64_t before = combined_batches_.empty() ? 0 : combined_batches_.rbegin()->second;
  if (batch == before) return;
  combined_batches_[start_.step] = batch;
  if (before > 0 && session.is_chief())
    fmt::print("the combined batch changes from {} to {} at step {}\n", before, batch, start_.step);
}

void Checkpoints::resume(const poseidon::Checkpoint& saved) {
  for (const Variable& variable : network_.variables()) {
    restore(saved.model.at(variable.name), variable.values);
    restore(saved.state.at(velocity_name(variable)), variable.velocity);
  }
  start_ = {saved.step, std::stoll(saved.notes.at("epoch")), std::stoll(saved.notes.at("sample"))};
  if (saved.notes.contains(batches_note)) nlohmann::json::parse(saved.notes.at(batches_note)).get_to(combined_batches_);
  saved_step_ = tried_step_ = start_.step;
  if (session_.is_chief() && options_.max_steps && start_.step > *options_.max_steps) {
    warn(fmt::format("the checkpoint is of step {}, past --max_steps {}, so this job trains nothing", start_.step,
                     *options_.max_steps));
  }
}

poseidon::Checkpoint Checkpoints::describe(const Position& next) const {
  poseidon::Checkpoint checkpoint{next.step};
  checkpoint.notes = {{"epoch", std::to_string(next.epoch)}, {"sample", std::to_string(next.sample)}};
  checkpoint.notes[batches_note] = nlohmann::json(combined_batches_).dump();
  for (const Variable& variable : network_.variables()) {
    checkpoint.model[variable.name] = variable.weights();
    checkpoint.state[velocity_name(variable)] = {variable.velocity.data(), variable.shape};
  }
  return checkpoint;
}

bool Checkpoints::is_due(std::int64_t step) {
  if (!folder_ || !(session_.is_chief() || session_.compresses()) || step == tried_step_) return false;
  if (const auto steps = options_.checkpoint_steps) return step / *steps > tried_step_ / *steps;
  double passed_s = std::chrono::duration<double>(Clock::now() - tried_at_).count();
  if (session_.compresses()) {
    if (step < next_look_) return false;
    session_.broadcast({&passed_s, {1}});
    const double share_left = std::clamp(options_.checkpoint_seconds / passed_s - 1, 0.0, 1.0);
    next_look_ = step + static_cast<std::int64_t>(share_left * static_cast<double>(step - tried_step_));
  }
  return passed_s >= options_.checkpoint_seconds;
}

void Checkpoints::save_at_interval(const Position& next) {
  try {
    constexpr auto writing = poseidon::Writing::in_background;
    if (folder_)
      session_.compresses() ? folder_->save_together(describe(next), writing) : folder_->save(describe(next), writing);
  } catch (const poseidon::SaveFailed& error) {
    if (session_.is_chief()) warn(error.what());
  }
  tried_step_ = next.step;
  tried_at_ = Clock::now();
}

void Checkpoints::save_at_end(const Position& next) {
  if (!folder_ || saved_step_ == next.step) return;
  // Each worker may have velocities of its own, and something that it has not sent yet.
  session_.is_asynchronous() || session_.compresses() ? folder_->save_together(describe(next))
                                                      : folder_->save(describe(next));
  saved_step_ = next.step;
}

void Checkpoints::try_to_save_at_end(const Position& next) try {
  save_at_end(next);
} catch (const poseidon::SaveFailed& error) {
  if (session_.is_chief()) warn(error.what());
}

}  // namespace worker

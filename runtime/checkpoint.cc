// Saves and resumes a job: the workers' part. The files themselves are in runtime/checkpoint/.
#include <fmt/core.h>
#include <poseidon/checkpoint.h>

#include <array>
#include <deque>

#include "core/keeper/status_page.h"
#include "core/math/tensor_view.h"
#include "runtime/checkpoint/checkpoint_difference.h"
#include "runtime/checkpoint/checkpoint_files.h"
#include "runtime/checkpoint/divergence.h"
#include "runtime/job/host_copy.h"
#include "runtime/job/session_state.h"

namespace poseidon {
namespace {

using Facts = std::map<std::string, std::string>;

/// The workers of a job that was killed a moment ago may still be ending.
constexpr std::chrono::seconds lock_patience{2};
/// A chief that is cut off ends after its `timeout`, and NFS keeps a lost host's locks for 90 s.
constexpr std::chrono::seconds lost_chiefs_lease{120};

Facts with_shapes(Facts facts, const NamedTensors& model, const std::set<std::string>& buffers) {
  for (const auto& [name, tensor] : model) {
    facts['\'' + name + '\''] = buffers.contains(name) ? std::string(name_of(tensor.dtype)) : describe(tensor);
  }
  return facts;
}

void check_same_job(const Facts& saved, const Facts& mine) {
  const auto value = [](const Facts& facts, const std::string& key) {
    return facts.contains(key) ? facts.at(key) : "missing";
  };
  for (const Facts* side : {&mine, &saved}) {
    for (const auto& [key, unused] : *side) {
      if (value(saved, key) == value(mine, key)) continue;
      throw Error(fmt::format("it is of another model or job: {} is {} there, and {} here. Use another folder", key,
                              value(saved, key), value(mine, key)));
    }
  }
}

}  // namespace

class __attribute__((visibility("hidden"))) CheckpointFolder::State {
 public:
  State(std::shared_ptr<Job> job, const std::string& path, Facts facts, std::int64_t keep)
      : job_(std::move(job)), files_(path, keep), facts_(std::move(facts)) {}

  std::optional<Checkpoint> resume(const NamedTensors& model, const std::set<std::string>& buffers) {
    const auto memory = std::make_shared<Buffer>();
    std::optional<DivergenceCheck> divergence;
    const std::string call = "the resume from a checkpoint";
    Found found;
    together(call, [&] {
      divergence.emplace(model, buffers);
      if (job_->is_chief()) found = read(*memory);
    });
    found = job_->collectives().allgather_values(call, found).front();
    if (!job_->is_chief()) memory->resize(found.size_bytes);
    job_->collectives().copy_from(0, host_device(), std::array{memory->bytes()}, "the checkpoint");

    std::optional<CheckpointFile> file;
    together("the check of the checkpoint", [&] {
      check_none_is_newer(found.newest_step);
      if (!found.path.empty()) file = own_part(found.path, memory->bytes(), model, buffers);
    });
    divergence_ = std::move(divergence);
    if (!file) return std::nullopt;
    CompressionControl& compression = job_->compression();
    if (const auto saved = Carried::compression_in(file->checkpoint, job_->config())) compression.adopt(*saved);
    job_->carried().take_from(file->checkpoint, job_->workers().size());
    if (!compression.current().of_updates()) job_->carried().forget_resumed(/*keeps_errors=*/compression.is_on());
    job_->plans().adopt(file->plans, job_->placement(), job_->config());
    if (job_->is_chief()) own_status_page().saved_step = file->checkpoint.step;
    job_->print_on_chief(fmt::format("resumed from step {} ({})\n", file->checkpoint.step, found.path));
    file->checkpoint.memory = memory;
    return std::move(file->checkpoint);
  }

  void save(const Checkpoint& checkpoint) {
    check_step(checkpoint);
    if (!job_->is_chief()) return;
    check_finite(checkpoint);
    write_file(checkpoint, {});
  }

  void save_together(Checkpoint mine) {
    std::deque<HostCopy> copies;
    job_->carried().add_to(mine, job_->config(), job_->compression().current(), [&](Device& device, Bytes bytes) {
      return copies.emplace_back(*job_, device, bytes).bytes();
    });
    const std::string call = fmt::format("the save of step {}", mine.step);
    CheckpointSummary summary;
    together(call, [&] {
      check_step(mine);
      check_finite(mine);
      if (job_->workers().size() > 1) summary = summary_of(mine);
    });
    const CheckpointSummary chiefs =
        job_->collectives().allgather_values(call, job_->is_chief() ? summary : CheckpointSummary()).front();
    ByteString own;
    together(call, [&] {
      if (!job_->is_chief())
        own = encode_checkpoint({{.differences = {difference_of(mine, summary, chiefs)}}}).joined();
    });
    const std::vector<Buffer> others = job_->collectives().gather_bytes(own, call);
    together(call, [&] {
      std::vector<Checkpoint::Difference> differences(1);
      for (const Buffer& each : others)
        differences.push_back(decode_checkpoint(each.bytes()).checkpoint.differences.at(0));
      if (job_->is_chief()) write_file(mine, std::move(differences));
    });
  }

 private:
  enum class Outcome : std::uint8_t { done, refused, not_saved };

  /// What the chief has found in the folder: the newest step that has a file, and the file that it has read.
  struct Found {
    std::int64_t newest_step = -1;
    std::size_t size_bytes = 0;
    std::string path;

    static auto fields(auto& self) { return std::tie(self.newest_step, self.size_bytes, self.path); }
  };

  /// Every worker does its `work`. If any throws, all throw the first worker's error.
  void together(const std::string& call, const std::function<void()>& work) {
    std::pair<Outcome, std::string> mine{Outcome::done, ""};
    try {
      work();
    } catch (const Error& error) {
      mine = {dynamic_cast<const SaveFailed*>(&error) != nullptr ? Outcome::not_saved : Outcome::refused, error.what()};
    }
    for (const auto& [outcome, text] : job_->collectives().allgather_values(call, mine)) {
      if (outcome == Outcome::not_saved) throw SaveFailed(text);
      if (outcome == Outcome::refused) throw Error(text);
    }
  }

  Found read(Buffer& bytes) {
    const std::int64_t expected_step = own_status_page().step_saved_elsewhere.exchange(0);
    const std::chrono::seconds timeout(static_cast<std::int64_t>(job_->config().timeout_s));
    files_.take(expected_step > 0 ? timeout + lost_chiefs_lease : lock_patience);
    const std::optional<std::string> path = files_.read_newest(bytes);
    if (!path && expected_step > 0) {
      throw Error(
          fmt::format("the chief has moved, and {} on this host lacks the checkpoint of step {}. To go on "
                      "without the chief's host, keep the checkpoints on shared storage",
                      files_.folder(), expected_step));
    }
    return {files_.newest_step(), bytes.bytes().size(), path.value_or("")};
  }

  /// Where each host has a folder of its own, the job's hosts may have come in another order than last time.
  void check_none_is_newer(std::int64_t chiefs_step) const {
    const std::int64_t step = files_.newest_step();
    if (step <= chiefs_step) return;
    throw Error(
        fmt::format("{} has a checkpoint of step {} in {}, and {} has {}. Copy it to the chief's host to go on "
                    "from it, or move it away",
                    job_->worker_name(job_->workers().me()), step, files_.folder(), job_->worker_name(0),
                    chiefs_step < 0 ? "none" : fmt::format("none after step {}", chiefs_step)));
  }

  [[nodiscard]] CheckpointFile own_part(const std::string& path, ConstBytes bytes, const NamedTensors& model,
                                        const std::set<std::string>& buffers) const try {
    CheckpointFile file = decode_checkpoint(bytes);
    Checkpoint& checkpoint = file.checkpoint;
    const bool goes_on_with_updates =
        Carried::compression_in(checkpoint, job_->config()).value_or(Compression()).of_updates();
    checkpoint.is_own = std::ssize(checkpoint.differences) == job_->workers().size() &&
                        (job_->is_asynchronous() || goes_on_with_updates || !file.is_asynchronous);
    if (checkpoint.is_own) apply_difference(checkpoint.differences[job_->workers().me()], checkpoint);
    check_same_job(with_shapes(file.facts, checkpoint.model, buffers), with_shapes(facts_, model, buffers));
    return file;
  } catch (const Error& error) {
    throw Error(fmt::format("cannot resume from {}: {}", path, error.what()));
  }

  void check_step(const Checkpoint& checkpoint) const {
    if (!divergence_) throw Error("call resume before save, or another job's checkpoints could be replaced");
    if (checkpoint.step < 0) throw Error(fmt::format("there is no step {} to save", checkpoint.step));
  }

  void check_finite(const Checkpoint& checkpoint) const {
    const std::optional<std::string> name = divergence_ ? divergence_->find(checkpoint.model) : std::nullopt;
    if (!name) return;
    throw SaveFailed(
        fmt::format("cannot save step {}: training has diverged, and '{}' is not finite on {}; the earlier "
                    "checkpoints are as they were",
                    checkpoint.step, *name, job_->worker_name(job_->workers().me())));
  }

  void write_file(Checkpoint checkpoint, std::vector<Checkpoint::Difference> differences) {
    const std::int64_t step = checkpoint.step;
    checkpoint.differences = std::move(differences);
    const std::string plans = job_->plans().encode(job_->placement(), job_->config());
    const bool has_own_optimizers = job_->is_asynchronous() || job_->compression().current().of_updates();
    files_.write(step, encode_checkpoint({std::move(checkpoint), facts_, plans, has_own_optimizers}));
    own_status_page().saved_step = step;
  }

  std::shared_ptr<Job> job_;
  CheckpointFiles files_;
  Facts facts_;
  std::optional<DivergenceCheck> divergence_;  ///< From the resume on.
};

CheckpointFolder::CheckpointFolder(Session& session, std::string path, Facts facts, std::int64_t keep) {
  if (path.empty()) throw Error("the checkpoint folder's name is empty");
  if (keep < 1) throw Error(fmt::format("keep is {}, but at least 1 checkpoint must be kept", keep));
  state_ = std::make_unique<State>(session.state_->job, path, std::move(facts), keep);
}
CheckpointFolder::CheckpointFolder(CheckpointFolder&& other) noexcept = default;
CheckpointFolder& CheckpointFolder::operator=(CheckpointFolder&& other) noexcept = default;
CheckpointFolder::~CheckpointFolder() = default;

std::optional<Checkpoint> CheckpointFolder::resume(const NamedTensors& model, const std::set<std::string>& buffers) {
  return state_->resume(model, buffers);
}
void CheckpointFolder::save(const Checkpoint& checkpoint) { state_->save(checkpoint); }
void CheckpointFolder::save_together(const Checkpoint& mine) { state_->save_together(mine); }

}  // namespace poseidon

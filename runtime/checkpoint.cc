// Saves and resumes a job: the workers' part. The files themselves are in runtime/checkpoint/.
#include <fmt/core.h>
#include <poseidon/checkpoint.h>
#include <unistd.h>

#include <deque>
#include <random>

#include "core/base/log.h"
#include "core/keeper/status_page.h"
#include "core/math/combine.h"
#include "core/math/tensor_view.h"
#include "runtime/checkpoint/checkpoint_difference.h"
#include "runtime/checkpoint/checkpoint_files.h"
#include "runtime/checkpoint/divergence.h"
#include "runtime/job/checkpoint_search.h"
#include "runtime/job/host_copy.h"
#include "runtime/job/session_state.h"

namespace poseidon {
namespace {

using Facts = std::map<std::string, std::string>;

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

std::uint64_t new_run() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>(1, std::uint64_t{1} << 53)(source);  // Any JSON reader takes it.
}

/// Moves the values into `memory`, so that the program may change its own.
void detach(EncodedTensors& encoded, Buffer& memory) {
  std::size_t size_bytes = 0;
  for (const ConstBytes values : encoded.values) size_bytes += values.size();
  std::byte* next = memory.resize(size_bytes).data();
  for (const ConstBytes values : encoded.values) next = std::ranges::copy(values, next).out;
  encoded.values = {memory.bytes()};
}

}  // namespace

class __attribute__((visibility("hidden"))) CheckpointFolder::State {
 public:
  State(std::shared_ptr<Job> job, const std::string& path, Facts facts, std::int64_t keep)
      : job_(std::move(job)),
        folder_(crc32_of(bytes_of(path))),
        keep_(keep),
        files_(path, keep),
        facts_(std::move(facts)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { job_->saves().wait_for_write(); }

  /// A forked process lacks the thread that writes.
  [[nodiscard]] bool is_inherited() const { return process_ != getpid(); }

  std::optional<Checkpoint> resume(const NamedTensors& model, const std::set<std::string>& buffers) {
    job_->saves().wait_for_write();
    std::optional<DivergenceCheck> divergence;
    on_every_worker(*job_, "the resume from a checkpoint", [&] { divergence.emplace(model, buffers); });
    const auto memory = std::make_shared<Buffer>();
    const FoundCheckpoint found = find_checkpoint(*job_, files_, folder_, *memory);
    std::optional<CheckpointFile> file;
    on_every_worker(*job_, "the check of the checkpoint", [&] {
      if (found.worker >= 0) file = own_part(found.path, memory->bytes(), model, buffers);
      if (found.worker > 0 && job_->is_chief()) files_.make_way_for(found.offer, /*chiefs_place=*/std::nullopt);
    });
    divergence_ = std::move(divergence);
    const Origin& past = found.offer.origin;
    origin_ = {file && past.run != 0 ? past.run : new_run(), file ? found.resumes + 1 : 0, found.chiefs_place};
    prepare_copies(found, memory);
    if (!file) return std::nullopt;
    CompressionControl& compression = job_->compression();
    if (const auto saved = Carried::compression_in(file->checkpoint, job_->config())) compression.adopt(*saved);
    job_->carried().take_from(file->checkpoint, job_->workers().size());
    if (!compression.current().of_updates()) job_->carried().forget_resumed(/*keeps_errors=*/compression.is_on());
    job_->plans().adopt(file->plans, job_->placement(), job_->config());
    job_->print_on_chief(fmt::format("resumed from step {} ({}{})\n", file->checkpoint.step, found.path,
                                     found.worker == 0 ? "" : " on " + job_->host_name(found.worker)));
    file->checkpoint.memory = memory;
    return std::move(file->checkpoint);
  }

  void save(const Checkpoint& checkpoint, Writing writing) {
    check_step(checkpoint);
    if (!job_->is_chief()) return;
    check_finite(checkpoint);
    write_file(checkpoint, {}, writing);
  }

  void save_together(Checkpoint mine, Writing writing) {
    std::deque<HostCopy> copies;
    job_->carried().add_to(mine, job_->config(), job_->compression().current(), [&](Device& device, Bytes bytes) {
      return copies.emplace_back(*job_, device, bytes).bytes();
    });
    const std::string call = fmt::format("the save of step {}", mine.step);
    CheckpointSummary summary;
    on_every_worker(*job_, call, [&] {
      check_step(mine);
      check_finite(mine);
      if (job_->workers().size() > 1) summary = summary_of(mine);
    });
    const CheckpointSummary chiefs =
        job_->collectives().allgather_values(call, job_->is_chief() ? summary : CheckpointSummary()).front();
    ByteString own;
    on_every_worker(*job_, call, [&] {
      if (!job_->is_chief())
        own = encode_checkpoint({{.differences = {difference_of(mine, summary, chiefs)}}}).joined();
    });
    const std::vector<Buffer> others = job_->collectives().gather_bytes(own, call);
    on_every_worker(*job_, call, [&] {
      std::vector<Checkpoint::Difference> differences(1);
      for (const Buffer& each : others)
        differences.push_back(decode_checkpoint(each.bytes()).checkpoint.differences.at(0));
      if (job_->is_chief()) write_file(mine, std::move(differences), writing);
    });
  }

  void reserve(std::size_t size_bytes) {
    // With room for small things, and for what other workers have of their own.
    if (job_->is_chief()) start_write([this, size_bytes] { zero_out(image_.resize(size_bytes + size_bytes / 16)); });
  }

  void wait() {
    job_->saves().wait_for_write();
    if (const std::optional<std::string> cause = std::exchange(failure_, std::nullopt)) throw SaveFailed(*cause);
  }

 private:
  /// Every worker has the bytes of a checkpoint that was found, so the chief and the holder get it without traffic.
  void prepare_copies(const FoundCheckpoint& found, const std::shared_ptr<const Buffer>& memory) {
    const int me = job_->workers().me();
    const std::int64_t step = found.offer.step;
    std::shared_ptr<CopyFolder> folder;
    if (!found.apart.empty()) {
      copies_ = std::make_shared<CheckpointCopies>(job_->engine(), job_->workers(), job_->new_channel(), found.apart);
      const Offer start = found.worker >= 0 ? found.offer : Offer{.origin = origin_};
      if (found.apart.contains(me))
        folder = std::make_shared<CopyFolder>(CheckpointFiles(files_.folder(), keep_), start, found.chiefs_place);
      if (folder || job_->is_chief()) copies_->listen(folder);
      if (job_->is_chief()) job_->saves().add(copies_);
      job_->collectives().barrier();  // No piece may come before its listener.
    }
    if (found.worker < 0) return;
    if (job_->is_chief()) {
      const LastSaved saved{step, found.offer.origin.run, origin_.resumes, folder_};
      own_status_page().note_saved(saved);
      if (found.worker == 0) return announce(saved, /*holder_has_it=*/true);
      start_write([this, saved, memory] {
        files_.write(saved.step, {{}, {memory->bytes()}});
        announce(saved, /*holder_has_it=*/true);
      });
    } else if (folder && me == copies_->holder() && me != found.worker) {
      start_write([folder, step, memory] { folder->keep_resumed(step, memory->bytes()); });
    }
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

  void write_file(Checkpoint checkpoint, std::vector<Checkpoint::Difference> differences, Writing writing) {
    const LastSaved saved{checkpoint.step, origin_.run, origin_.resumes, folder_};
    checkpoint.differences = std::move(differences);
    const std::string plans = job_->plans().encode(job_->placement(), job_->config());
    const bool has_own_optimizers = job_->is_asynchronous() || job_->compression().current().of_updates();
    EncodedTensors encoded = encode_unsealed({std::move(checkpoint), facts_, plans, has_own_optimizers, origin_});
    job_->saves().wait_for_write();
    failure_.reset();
    if (writing == Writing::in_background) detach(encoded, image_);
    auto write = [this, saved, encoded = std::move(encoded)]() mutable {
      seal(encoded);
      try {
        files_.write(saved.step, encoded);
      } catch (const SaveFailed&) {
        own_status_page().has_failed_to_save = true;
        throw;
      }
      announce(saved, /*holder_has_it=*/false);
    };
    writing == Writing::in_background ? start_write(std::move(write)) : write();
  }

  void start_write(std::function<void()> write) {
    job_->saves().start([this, write = std::move(write)] {
      try {
        write();
      } catch (const Error& error) {
        log_line(fmt::format("warning: {}", failure_.emplace(error.what())));
      }
    });
  }

  void announce(const LastSaved& saved, bool holder_has_it) {
    own_status_page().note_saved(saved);
    if (copies_) copies_->send(saved.step, files_.path_of(saved.step), holder_has_it);
  }

  std::shared_ptr<Job> job_;
  pid_t process_ = getpid();
  std::uint32_t folder_;
  std::int64_t keep_;
  CheckpointFiles files_;
  Facts facts_;
  // From the resume on.
  std::optional<DivergenceCheck> divergence_;
  Origin origin_;
  std::shared_ptr<CheckpointCopies> copies_;
  // Of the last write in the background.
  Buffer image_;
  std::optional<std::string> failure_;
};

CheckpointFolder::CheckpointFolder(Session& session, std::string path, Facts facts, std::int64_t keep) {
  if (path.empty()) throw Error("the checkpoint folder's name is empty");
  if (keep < 1) throw Error(fmt::format("keep is {}, but at least 1 checkpoint must be kept", keep));
  state_ = std::make_unique<State>(session.state_->job, path, std::move(facts), keep);
}
CheckpointFolder::CheckpointFolder(CheckpointFolder&& other) noexcept = default;
CheckpointFolder& CheckpointFolder::operator=(CheckpointFolder&& other) noexcept = default;
CheckpointFolder::~CheckpointFolder() {
  if (state_ && state_->is_inherited()) std::ignore = state_.release();
}

std::optional<Checkpoint> CheckpointFolder::resume(const NamedTensors& model, const std::set<std::string>& buffers) {
  return state_->resume(model, buffers);
}
void CheckpointFolder::save(const Checkpoint& checkpoint, Writing writing) { state_->save(checkpoint, writing); }
void CheckpointFolder::save_together(const Checkpoint& mine, Writing writing) { state_->save_together(mine, writing); }
void CheckpointFolder::reserve(std::size_t size_bytes) { state_->reserve(size_bytes); }
void CheckpointFolder::wait() { state_->wait(); }

}  // namespace poseidon

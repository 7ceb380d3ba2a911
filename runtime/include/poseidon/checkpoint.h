// Saves a job's state, and resumes from it.
#pragma once

#include <poseidon/error.h>
#include <poseidon/tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace poseidon {

class Session;

/// By name, in host memory.
using NamedTensors = std::map<std::string, ConstTensor>;

/// A checkpoint was not saved, because the disk refused it or the weights are not finite. The earlier ones are as they
/// were, and a later save may work.
class POSEIDON_API SaveFailed : public Error {
 public:
  using Error::Error;
};

/// All that a worker needs to go on.
struct Checkpoint {
  /// What one worker saved that is not as the chief's.
  struct Difference {
    NamedTensors model = {};
    NamedTensors state = {};
    std::map<std::string, std::string> notes = {};
    /// The tensors of the chief's state that this worker did not have.
    std::set<std::string> missing_state = {};
  };

  std::int64_t step = 0;
  NamedTensors model = {};
  /// The optimizer's tensors, and any others.
  NamedTensors state = {};
  /// The program's own, in UTF-8.
  std::map<std::string, std::string> notes = {};
  /// Owns the tensors of one that was read.
  std::shared_ptr<const void> memory = {};
  /// Of one that was read: an entry for each worker that took part in `save_together`, and none after `save`.
  std::vector<Difference> differences = {};
  /// Of one that was read: whether it is what this worker saved. Otherwise it is the chief's.
  bool is_own = false;
};

/// When a save returns: once the file is on the disk, or as soon as the tensors have been copied in memory. A write in
/// the background warns if it fails. The next save waits for it, and so does the session's end.
enum class Writing : std::uint8_t { at_once, in_background };

/// A folder on the chief's host that holds a job's newest checkpoints. They carry the session's plans too. Unless the
/// hosts share the folder, a second one gets a copy of each.
class POSEIDON_API CheckpointFolder {
 public:
  static constexpr std::int64_t default_keep = 2;

  /// `facts` name what else must be as it was for a resume to make sense, as in {{"the seed", "7"}}. `keep` is the
  /// number of checkpoints that stay.
  CheckpointFolder(Session& session, std::string path, std::map<std::string, std::string> facts = {},
                   std::int64_t keep = default_keep);
  CheckpointFolder(CheckpointFolder&& other) noexcept;
  CheckpointFolder& operator=(CheckpointFolder&& other) noexcept;
  ~CheckpointFolder();

  /// A collective, which comes before `add_model` and any save. From here on, the folder is this job's alone, for as
  /// long as this object lives. Every worker gets the newest checkpoint that is whole, if there is any: its own part,
  /// if as many workers saved it together, and otherwise the chief's. A synchronous job also gets the chief's part of
  /// what an asynchronous one saved, since its workers must all make the same updates.
  ///
  /// `model` is the one that training would start from. A tensor that is not finite there never has to be. Those that
  /// `buffers` names are not trained: they may have another shape in the checkpoint, and may hold minus infinity.
  ///
  /// It throws, and changes no checkpoint, if another job has the folder, if the checkpoint has another model or other
  /// facts, if all are damaged, if another worker's host has a later one of another run, or if the folder cannot be
  /// written.
  std::optional<Checkpoint> resume(const NamedTensors& model, const std::set<std::string>& buffers = {});

  /// For a state that is the same on all workers. The chief writes it, or throws SaveFailed. On other workers, it does
  /// nothing.
  void save(const Checkpoint& checkpoint, Writing writing = Writing::at_once);

  /// A collective, for a state that may differ between workers. Only what differs from the chief's travels, and takes
  /// room. If it throws, it does on every worker.
  void save_together(const Checkpoint& mine, Writing writing = Writing::at_once);

  /// Gets the memory for saves of that size ready, in the background. Otherwise the first `in_background` takes longer.
  void reserve(std::size_t size_bytes);
  /// Returns when this worker's write in the background has ended, and throws SaveFailed if that has failed.
  void wait();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace poseidon

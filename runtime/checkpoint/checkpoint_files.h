// The files of a checkpoint folder. Whenever the process or its host dies, every file that has its name is whole.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/base/atomic_file.h"
#include "core/base/buffer.h"
#include "runtime/checkpoint/checkpoint_format.h"

namespace poseidon {

class CheckpointFiles {
 public:
  CheckpointFiles(const std::filesystem::path& folder, std::int64_t keep)
      : folder_(std::filesystem::absolute(folder)), keep_(keep) {}

  [[nodiscard]] std::string folder() const { return folder_.string(); }
  [[nodiscard]] std::filesystem::path path_of(std::int64_t step) const;

  /// Makes the folder and locks it. Throws if it cannot be written, or another job keeps it for longer than `patience`.
  void take(std::chrono::seconds patience);
  /// Throws if the folder or a file may not be read. These two warn of the damaged files that they come upon.
  Offer newest();
  /// Returns whether it is whole.
  bool read(std::int64_t step, Buffer& bytes);
  /// For a folder that gets a run's checkpoints from another host, from `start` on. Those of another run move into a
  /// folder within it, and stay there. Copies from `chiefs_place` that the chief has no more move too, but make way for
  /// the next such copies.
  void make_way_for(const Offer& start, std::optional<std::uint32_t> chiefs_place);

  /// Afterwards the folder has this one as its newest, and `keep` in all. Damaged ones get ".damaged" after their
  /// names. Throws SaveFailed.
  void write(std::int64_t step, const EncodedTensors& encoded);
  /// The same, a piece at a time and in order.
  void write_piece(std::int64_t step, ConstBytes piece, bool is_first, bool is_last);

 private:
  /// The newest first.
  [[nodiscard]] std::vector<std::int64_t> steps() const;
  void remove_drafts() const;
  void remove_all_but_kept(std::int64_t new_step) const;

  std::filesystem::path folder_;
  std::int64_t keep_;
  std::shared_ptr<const void> lock_;
  std::set<std::int64_t> damaged_;
  std::unique_ptr<AtomicFile> draft_;
  std::int64_t last_step_ = 0;  ///< That was found or written here.
};

}  // namespace poseidon

// The files of a checkpoint folder. Whenever the process or its host dies, every file that has its name is whole.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/buffer.h"
#include "runtime/checkpoint/checkpoint_format.h"

namespace poseidon {

class CheckpointFiles {
 public:
  CheckpointFiles(const std::filesystem::path& folder, std::int64_t keep)
      : folder_(std::filesystem::absolute(folder)), keep_(keep) {}

  [[nodiscard]] std::string folder() const { return folder_.string(); }

  /// The step in the newest one's name. It is -1 if there is none, or the folder cannot be read.
  [[nodiscard]] std::int64_t newest_step() const;

  /// Makes the folder and locks it. Throws if it cannot be written, or another job keeps it for longer than `patience`.
  void take(std::chrono::seconds patience);
  /// Reads the newest one that is whole, and returns its path. It warns of damaged ones, and throws if all are.
  std::optional<std::string> read_newest(Buffer& bytes);
  /// Afterwards the folder has this one as its newest, and `keep` in all. Damaged ones get ".damaged" after their
  /// names. Throws SaveFailed.
  void write(std::int64_t step, const EncodedTensors& encoded);

 private:
  [[nodiscard]] std::filesystem::path path_of(std::int64_t step) const;
  /// The newest first.
  [[nodiscard]] std::vector<std::int64_t> steps() const;
  void remove_drafts() const;
  void remove_all_but_kept(std::int64_t new_step) const;

  std::filesystem::path folder_;
  std::int64_t keep_;
  std::shared_ptr<const void> lock_;
  std::vector<std::filesystem::path> damaged_;
  std::int64_t last_step_ = 0;  ///< That was read or written here.
};

}  // namespace poseidon

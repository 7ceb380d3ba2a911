// Where a checkpoint comes from, and so which of several hosts' checkpoints a job goes on from.
//
// A *run* is one training, from its first step through all its resumes. A host that was lost may come back with a later
// step of a past that the run has given up. So a checkpoint that has more resumes behind it is the newer one.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace poseidon {

/// All are 0 in the files of releases that kept none.
struct Origin {
  std::uint64_t run = 0;
  std::int64_t resumes = 0;
  std::uint32_t place = 0;  ///< The checksum of the chief's host and folder.
};

/// The newest checkpoint in a worker's folder that is not known to be damaged.
struct Offer {
  std::int64_t step = -1;  ///< None, if negative.
  Origin origin = {};
  std::int64_t damaged_step = -1;  ///< The highest.

  [[nodiscard]] bool has_file() const { return step >= 0; }
};

/// Each is a worker.
struct Source {
  std::optional<int> chosen;
  /// It has a checkpoint of another run, which may be the one that is meant. Only the user can tell.
  std::optional<int> rival;
  /// It has the copy of a checkpoint that the user has removed from the chief's folder.
  std::optional<int> overruled;
};

/// The newest checkpoint of a run that psd_run has seen.
std::optional<int> newest_of_run(std::span<const Offer> offers, std::uint64_t run);

/// For a job of which nothing is known. `offers` starts with the chief's.
Source choose_source(std::span<const Offer> offers, std::uint32_t chiefs_place);

}  // namespace poseidon

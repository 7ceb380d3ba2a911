// Finds the checkpoint that a job goes on from, on whichever worker's host it is, and gives it to all.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "runtime/checkpoint/checkpoint_files.h"
#include "runtime/job/job.h"

namespace poseidon {

/// Every worker does its `work`. If any throws, all throw the first worker's error, which stays a SaveFailed if it is.
void on_every_worker(Job& job, const std::string& call, const std::function<void()>& work);

struct FoundCheckpoint {
  int worker = -1;  ///< Who has read it. Negative if there is none.
  Offer offer;
  std::string path;
  std::uint32_t chiefs_place = 0;
  /// The most that the run is known to have had. Those of a past that is out of reach count too.
  std::int64_t resumes = 0;
  std::set<int> apart;  ///< See runtime/checkpoint/copies.h.
};

/// A collective, in which the chief takes its folder. `folder` is as in LastSaved.
FoundCheckpoint find_checkpoint(Job& job, CheckpointFiles& files, std::uint32_t folder, Buffer& bytes);

}  // namespace poseidon

#include "runtime/job/checkpoint_search.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/base/hostname.h"
#include "core/base/log.h"
#include "core/keeper/status_page.h"
#include "core/math/combine.h"
#include "runtime/checkpoint/folder_lock.h"

namespace poseidon {
namespace {

/// The workers of a job that was killed a moment ago may still be ending.
constexpr std::chrono::seconds lock_patience{2};
/// A chief that is cut off ends after its `timeout`, and NFS keeps a lost host's locks for 90 s.
constexpr std::chrono::seconds lost_chiefs_lease{120};
constexpr const char* resume_call = "the resume from a checkpoint";

struct ChiefsFolder {
  std::string path;
  std::string lock;
  std::uint32_t place = 0;
  /// What psd_run has seen the job save, if that may be in this folder.
  LastSaved expected;
  bool is_same_folder = false;
  bool has_other_hosts = false;

  static auto fields(auto& self) {
    return std::tie(self.path, self.lock, self.place, self.expected, self.is_same_folder, self.has_other_hosts);
  }
};

class CheckpointSearch {
 public:
  CheckpointSearch(Job& job, CheckpointFiles& files) : job_(job), files_(files) {}

  FoundCheckpoint run(std::uint32_t folder, Buffer& bytes) {
    on_every_worker(job_, resume_call, [&] {
      if (job_.is_chief()) take_folder(folder);
    });
    chiefs_ = gather(chiefs_).front();
    const bool is_apart = !job_.is_chief() && lock_holder(files_.folder()) != chiefs_.lock;
    FoundCheckpoint found;
    found.chiefs_place = chiefs_.place;
    for (std::size_t size_bytes = 0; size_bytes == 0;) {
      Offer mine;
      on_every_worker(job_, resume_call, [&] { mine = own_offer(is_apart); });
      offers_.clear();
      for (const auto& [offer, apart] : gather(std::pair(mine, is_apart))) {
        if (apart) found.apart.insert(static_cast<int>(offers_.size()));
        offers_.push_back(offer);
      }
      found.worker = choose().value_or(-1);
      if (found.worker < 0) break;
      found.offer = offers_[found.worker];
      const bool reads = found.worker == job_.workers().me();
      on_every_worker(job_, resume_call, [&] {
        if (reads && files_.read(mine.step, bytes)) size_bytes = bytes.bytes().size();
      });
      std::tie(size_bytes, found.path) =
          gather(std::pair(size_bytes, files_.path_of(found.offer.step).string()))[found.worker];
      bytes.resize(size_bytes);
    }
    explain(found);
    found.resumes = std::max(found.offer.origin.resumes, chiefs_.is_same_folder ? chiefs_.expected.resumes : 0);
    if (found.worker >= 0)
      job_.collectives().copy_from(found.worker, host_device(), std::array{bytes.bytes()}, "the checkpoint");
    return found;
  }

 private:
  template <class T>
  std::vector<T> gather(const T& mine) {
    return job_.collectives().allgather_values(resume_call, mine);
  }

  void take_folder(std::uint32_t folder) {
    StatusPage& page = own_status_page();
    const bool is_first = !page.resumes.exchange(true);
    chiefs_.is_same_folder = page.saved_earlier.folder == folder;
    if (is_first || chiefs_.is_same_folder) chiefs_.expected = page.saved_earlier;
    if (chiefs_.is_same_folder) page.saved_earlier = {};
    chiefs_.has_other_hosts = page.has_other_hosts;
    const std::chrono::seconds timeout(static_cast<std::int64_t>(job_.config().timeout_s));
    files_.take(page.has_other_hosts ? timeout + lost_chiefs_lease : lock_patience);
    chiefs_.path = files_.folder();
    chiefs_.lock = lock_holder(files_.folder());
    const std::string place = own_hostname() + ':' + files_.folder();
    chiefs_.place = crc32_of(bytes_of(place));
  }

  Offer own_offer(bool is_apart) try {
    return job_.is_chief() || is_apart ? files_.newest() : Offer();
  } catch (const Error&) {
    if (job_.is_chief()) throw;
    return {};  // Only the chief must have a folder.
  }

  std::optional<int> choose() {
    source_ = {};
    const bool is_known = chiefs_.expected.step > 0 && chiefs_.is_same_folder;
    if (is_known) source_.chosen = newest_of_run(offers_, chiefs_.expected.run);
    if (!source_.chosen && !(is_known && chiefs_.has_other_hosts)) source_ = choose_source(offers_, chiefs_.place);
    if (!source_.rival) return source_.chosen;
    throw Error(fmt::format(
        "{} has a checkpoint of step {} in its folder, which is not known to be of the same run as the others' in {}. "
        "Copy it to the chief's host to go on from it, or move it away",
        job_.worker_name(*source_.rival), offers_[*source_.rival].step, chiefs_.path));
  }

  /// A job does not go back, or start over, without a word.
  void explain(const FoundCheckpoint& found) const {
    const std::int64_t expected = chiefs_.expected.step;
    if (found.worker < 0 && offers_.front().damaged_step >= 0) {
      throw Error(
          fmt::format("every checkpoint in {} is damaged; restore one, or move them away to start anew", chiefs_.path));
    }
    if (found.worker < 0 && expected > 0 && chiefs_.is_same_folder) {
      throw Error(
          fmt::format("this job has saved step {}, but no worker's host has a checkpoint of it in {}, and it does not "
                      "start over. Bring back a host that has one",
                      expected, chiefs_.path));
    }
    if (!job_.is_chief()) return;
    if (found.worker < 0 && expected > 0) {
      log_line(fmt::format("warning: this job has saved step {} in another folder, and {} has no checkpoint", expected,
                           chiefs_.path));
    } else if (chiefs_.is_same_folder && found.worker >= 0 && found.offer.step < expected) {
      log_line(fmt::format("warning: no worker's host has step {}, so the job goes back to step {}", expected,
                           found.offer.step));
    }
    if (source_.overruled) {
      log_line(
          fmt::format("warning: step {} is gone from {}, so the job {}. {} has a copy, which it will move to "
                      "earlier-copies/ in its folder",
                      offers_[*source_.overruled].step, chiefs_.path, found.worker < 0 ? "starts anew" : "goes back",
                      job_.worker_name(*source_.overruled)));
    }
  }

  Job& job_;
  CheckpointFiles& files_;
  ChiefsFolder chiefs_;
  std::vector<Offer> offers_;
  Source source_;
};

}  // namespace

void on_every_worker(Job& job, const std::string& call, const std::function<void()>& work) {
  enum class Outcome : std::uint8_t { done, refused, not_saved };
  std::pair<Outcome, std::string> mine{Outcome::done, ""};
  try {
    work();
  } catch (const Error& error) {
    mine = {dynamic_cast<const SaveFailed*>(&error) != nullptr ? Outcome::not_saved : Outcome::refused, error.what()};
  }
  for (const auto& [outcome, text] : job.collectives().allgather_values(call, mine)) {
    if (outcome == Outcome::not_saved) throw SaveFailed(text);
    if (outcome == Outcome::refused) throw Error(text);
  }
}

FoundCheckpoint find_checkpoint(Job& job, CheckpointFiles& files, std::uint32_t folder, Buffer& bytes) {
  return CheckpointSearch(job, files).run(folder, bytes);
}

}  // namespace poseidon

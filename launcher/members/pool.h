// The hosts that a job may run on: those of its lists, or the tasks that start separately.
#pragma once

#include <string>
#include <vector>

#include "launcher/job/job_spec.h"

namespace poseidon::launcher {

enum class Presence : std::uint8_t {
  absent,
  awaited,  ///< It is likely to come at once, so a start waits for it.
  present,
  leaving,
};

struct Candidate {
  std::string host;  ///< As a Cluster has it.
  std::string name;  ///< As the user knows it.
  int workers = 0;
  Presence presence = Presence::present;
  bool is_needed = false;    ///< Whether the job cannot start without it.
  std::string absence = {};  ///< The cause, if it is known.
};

class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  virtual ~Pool() = default;

  /// In the order of their ranks. Call it often.
  virtual std::vector<Candidate> look() = 0;
  /// What keeps the job from a start, or nothing. Call it often while none of its attempts runs.
  virtual std::string obstacle_to_start(bool /*are_enough*/, History& /*history*/) { return {}; }
  /// The job on those hosts, as yet unchecked.
  virtual JobSpec job_on(const Words& hosts, const History& history) = 0;
  /// For an attempt that is about to train.
  virtual void begin(const JobSpec& /*job*/) {}
  /// Call it often while one does.
  virtual void follow(const Words& /*hosts*/, const History& /*history*/) {}
  virtual void tell(const std::string& /*news*/) {}

  /// No answer comes from it. Returns whether the job can do without it from now on.
  virtual bool miss(const std::string& host, const std::string& cause) = 0;
  /// The host has left or has been dropped, and has no rank any more.
  virtual void dismiss(const std::string& host) = 0;
  /// These two throw with the reason if the user may not. The first takes a name for each worker, and returns the
  /// hosts.
  virtual Words add(const Words& names) = 0;
  virtual void check_may_drop(const std::string& /*host*/) const {}
};

}  // namespace poseidon::launcher

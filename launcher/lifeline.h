// A connection from each keeper to psd_run, by which either end learns that the other's host is gone. Open MPI's own
// connections take a quarter of an hour to tell that if they carry any output, and mpirun may then still not end.
//
// After a greeting it carries only the kernel's keep-alive probes. So a psd_run that is suspended, or that waits for a
// pager, is not taken for lost.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cluster.h"
#include "launcher/descriptor.h"
#include "launcher/network.h"

namespace poseidon::launcher {

/// The keeper's end. It becomes readable once psd_run has ended, or has been out of reach for longer than `timeout_s`.
Descriptor hold_lifeline(const Endpoint& launcher, const std::string& token, int rank, double timeout_s);

/// psd_run's ends.
class Lifelines {
 public:
  Lifelines(const std::string& ip, std::string token, double timeout_s);

  [[nodiscard]] int port() const { return listener_.port(); }
  /// Readable when `take_lost` has work to do.
  [[nodiscard]] int descriptor() const { return poller_.get(); }
  /// The ranks whose lines have broken since the last call. One that its keeper has closed is not among them.
  std::vector<int> take_lost();

 private:
  struct Line {
    Descriptor socket;
    std::optional<int> rank{};  ///< Empty until it has shown the token.
  };

  void watch(int socket) const;
  void accept_line();

  Listener listener_;
  std::string token_;
  double timeout_s_;
  Descriptor poller_;
  std::map<int, Line> lines_;
};

}  // namespace poseidon::launcher

// The keeper's copies of its program's connections to the other ranks. core/keeper/connections.h says why it has them.
#pragma once

#include <vector>

#include "core/keeper/status_page.h"
#include "launcher/os/descriptor.h"

namespace poseidon::launcher {

class HeldConnections {
 public:
  /// Tells the page where to send them.
  explicit HeldConnections(StatusPage& page);

  /// Readable when `take` has work to do.
  [[nodiscard]] int descriptor() const { return socket_.get(); }
  /// Never waits.
  void take();

 private:
  Descriptor socket_;
  std::vector<Descriptor> held_;
};

}  // namespace poseidon::launcher

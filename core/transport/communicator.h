// Some of the job's ranks, such as the workers or the servers, numbered from 0. All communicators share one
// transport, so that one order of priority governs the link.
#pragma once

#include <algorithm>
#include <vector>

#include "core/transport/transport.h"

namespace poseidon {

class Communicator {
 public:
  /// `ranks` are the members' ranks in the job, and `hosts` numbers the host of every rank in the job.
  Communicator(Transport& transport, std::vector<int> ranks, const std::vector<int>& hosts);

  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  /// This process's number among the members, or -1.
  [[nodiscard]] int me() const { return me_; }
  [[nodiscard]] int peer(int member) const { return ranks_[member]; }
  [[nodiscard]] const std::vector<int>& peers() const { return ranks_; }
  [[nodiscard]] const std::vector<int>& hosts() const { return hosts_; }

  /// The members stand in a ring in which those of one host are neighbours, so that it leaves each host once.
  [[nodiscard]] int ring_position() const { return static_cast<int>(std::ranges::find(ring_, me_) - ring_.begin()); }
  [[nodiscard]] int in_ring(int position) const { return ring_[position]; }
  /// This member's neighbours in the ring. Bytes travel from left to right.
  [[nodiscard]] int left() const { return ring_[(ring_position() + size() - 1) % size()]; }
  [[nodiscard]] int right() const { return ring_[(ring_position() + 1) % size()]; }

  /// Sends `mine` to every member, and fills `all` with every member's bytes, in their order.
  Task allgather(MessageId id, ByteString mine, std::vector<ByteString>& all) const;

 private:
  Transport* transport_;
  std::vector<int> ranks_;
  std::vector<int> hosts_;
  std::vector<int> ring_;
  int me_ = -1;
};

}  // namespace poseidon

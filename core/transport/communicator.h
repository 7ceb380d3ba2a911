// Some of the job's ranks, such as the workers or the servers, numbered from 0. All communicators share one
// transport, so that one order of priority governs the link.
#pragma once

#include <vector>

#include "core/transport/transport.h"
#include "core/transport/tree.h"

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

  /// Takes a number for each member. Every member calls it at the same point, when nothing travels.
  void set_sites(std::vector<int> site_numbers);
  [[nodiscard]] const std::vector<int>& site_numbers() const { return site_numbers_; }
  /// A *site* is a group of hosts that reach each other much faster than they reach the rest. Each has its members.
  [[nodiscard]] const std::vector<std::vector<int>>& sites() const { return sites_; }
  [[nodiscard]] bool spans_sites() const { return sites_.size() > 1; }
  /// This member's.
  [[nodiscard]] const std::vector<int>& own_site() const;
  /// Some of the members, in that order, as one site.
  [[nodiscard]] Communicator subset(const std::vector<int>& members) const;
  /// This member's neighbours in the tree, as ranks in the job.
  [[nodiscard]] const Branch& branch() const { return branch_; }

  /// The members stand in a ring that leaves each host and each site once.
  [[nodiscard]] int ring_position() const { return ring_position_; }
  [[nodiscard]] int in_ring(int position) const { return ring_[position]; }
  /// This member's neighbours in the ring. Bytes travel from left to right.
  [[nodiscard]] int left() const { return ring_[(ring_position() + size() - 1) % size()]; }
  [[nodiscard]] int right() const { return ring_[(ring_position() + 1) % size()]; }

  /// A roll call: gives every member `mine`, and fills `all` with every member's bytes, in their order.
  Task allgather(MessageId id, ByteString mine, std::vector<ByteString>& all) const;

 private:
  explicit Communicator(Transport& transport) : transport_(&transport) {}

  Transport* transport_;
  std::vector<int> ranks_;
  std::vector<int> hosts_;
  std::vector<int> site_numbers_;
  std::vector<std::vector<int>> sites_;
  std::vector<int> ring_;
  Branch branch_;
  int ring_position_ = 0;
  int me_ = -1;
};

}  // namespace poseidon

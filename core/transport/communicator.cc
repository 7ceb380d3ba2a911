#include "core/transport/communicator.h"

#include <numeric>

namespace poseidon {

Communicator::Communicator(Transport& transport, std::vector<int> ranks, const std::vector<int>& hosts)
    : transport_(&transport), ranks_(std::move(ranks)), ring_(ranks_.size()) {
  for (int member = 0; member < size(); ++member) {
    hosts_.push_back(hosts[peer(member)]);
    if (peer(member) == transport.rank()) me_ = member;
  }
  std::iota(ring_.begin(), ring_.end(), 0);
  std::stable_sort(ring_.begin(), ring_.end(), [&](int a, int b) { return hosts_[a] < hosts_[b]; });
}

Task Communicator::allgather(MessageId id, ByteString mine, std::vector<ByteString>& all) const {
  all.resize(ranks_.size());
  Latch done;
  for (int member = 0; member < size(); ++member) {
    if (member == me_) continue;
    transport_->send_control(peer(member), id, mine);
    transport_->receive_control(peer(member), id, all[member], done);
  }
  all[me_] = std::move(mine);
  co_await done;
}

}  // namespace poseidon

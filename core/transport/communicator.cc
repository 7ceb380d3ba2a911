#include "core/transport/communicator.h"

#include <algorithm>
#include <numeric>

namespace poseidon {

Communicator::Communicator(Transport& transport, std::vector<int> ranks, const std::vector<int>& hosts)
    : transport_(&transport), ranks_(std::move(ranks)) {
  for (const int rank : ranks_) hosts_.push_back(hosts[rank]);
  set_sites(std::vector<int>(ranks_.size()));
}

Communicator Communicator::subset(const std::vector<int>& members) const {
  Communicator some(*transport_);
  for (const int member : members) {
    some.ranks_.push_back(ranks_[member]);
    some.hosts_.push_back(hosts_[member]);
  }
  some.set_sites(std::vector<int>(members.size()));
  return some;
}

void Communicator::set_sites(std::vector<int> site_numbers) {
  site_numbers_ = std::move(site_numbers);
  sites_ = group_by(site_numbers_);
  ring_.resize(ranks_.size());
  std::iota(ring_.begin(), ring_.end(), 0);
  std::ranges::sort(ring_, {}, [&](int member) { return std::tuple(site_numbers_[member], hosts_[member], member); });

  const auto own = std::ranges::find(ranks_, transport_->rank());
  if (own == ranks_.end()) return;
  me_ = static_cast<int>(own - ranks_.begin());
  ring_position_ = static_cast<int>(std::ranges::find(ring_, me_) - ring_.begin());
  branch_ = branch_of(me_, hosts_, site_numbers_);
  for (std::vector<int>* members : {&branch_.upper, &branch_.children}) {
    for (int& member : *members) member = peer(member);
  }
}

const std::vector<int>& Communicator::own_site() const {
  return *std::ranges::find(sites_, site_numbers_[me_], [&](const auto& site) { return site_numbers_[site.front()]; });
}

Task Communicator::allgather(MessageId id, ByteString mine, std::vector<ByteString>& all) const {
  all.resize(ranks_.size());
  return transport_->roll_calls().call(id, branch_, me_, std::move(mine), all);
}

}  // namespace poseidon

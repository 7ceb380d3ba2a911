#include "runtime/updates/round.h"

#include <fmt/core.h>

#include "core/code/quantiser.h"

namespace poseidon {
namespace {

/// An owner's code for its own share does not travel, so it can be a fine one.
constexpr int own_share_bits = 8;

std::span<float> part_of(std::span<float> values, Range range) { return values.subspan(range.begin, range.size()); }

}  // namespace

UpdateRound::UpdateRound(Job& job, MessageId id, std::span<const Range> groups, int most_bits)
    : job_(job), workers_(job.workers()), id_(id), most_bits_(most_bits) {
  for (const Range& range : groups) {
    Group& group = groups_.emplace_back();
    group.count = range.size();
    for (Messages* each : {&group.own, &group.parts, &group.means}) each->resize(workers_.size());
  }
}

Range UpdateRound::share_of(const Group& group, int owner) const {
  if (is_pair()) return {0, group.count};
  const Range blocks = even_part(group.count / quantised_block_values, workers_.size(), owner);
  return {blocks.begin * quantised_block_values, blocks.end * quantised_block_values};
}

int UpdateRound::bits_for(int owner) const { return owner == workers_.me() ? own_share_bits : bits_; }

void UpdateRound::open() { job_.engine().start(receive(shared_from_this())); }

Task UpdateRound::receive(std::shared_ptr<UpdateRound> self) {
  const Communicator& workers = self->workers_;
  for (std::size_t number = 0; Group & group : self->groups_) {
    const auto grant = [&](Messages& messages, int worker, int owner, Latch& done) {
      messages[worker] =
          std::make_unique<SizedMessage>(quantised_bytes(self->most_bits_, self->share_of(group, owner).size()));
      workers.transport().receive(messages[worker]->from(workers.peer(worker), self->id_of(number, owner == worker)),
                                  done);
    };
    for (int worker = 0; worker < workers.size(); ++worker) {
      if (worker == workers.me()) continue;
      grant(group.parts, worker, workers.me(), group.parts_received);
      if (!self->is_pair()) grant(group.means, worker, worker, group.means_received);
    }
    ++number;
  }
  self->note_sent_.add();
  co_await self->note_sent_;
}

void UpdateRound::send_note(const RoundNote& note, int bits) {
  bits_ = bits;
  job_.engine().start(exchange_notes(shared_from_this(), serialize(note)));
  job_.engine().after_started([] {});  // Or it could come after the news that this worker has finished.
}

Task UpdateRound::exchange_notes(std::shared_ptr<UpdateRound> self, ByteString mine) {
  self->note_sent_.count_down();
  std::vector<ByteString> all;
  Task allgather = self->workers_.allgather(self->id_, std::move(mine), all);
  co_await allgather;
  for (const ByteString& each : all) self->notes_.push_back(deserialize<RoundNote>(each));
  self->has_notes_ = true;
}

void UpdateRound::send(std::size_t group, std::span<float> values, bool has_news) {
  Group& mine = groups_[group];
  mine.has_news = has_news;
  for (int owner = 0; owner < workers_.size(); ++owner) {
    if (is_pair() && owner == workers_.me()) continue;
    const Range share = share_of(mine, owner);
    const std::size_t size_bytes =
        has_news || owner == workers_.me() ? quantised_bytes(bits_for(owner), share.size()) : 0;
    SizedMessage& message = *(mine.own[owner] = std::make_unique<SizedMessage>(size_bytes));
    message.set_size(size_bytes);
    if (size_bytes > 0) quantise(bits_for(owner), Fit::closest, workers_.me(), part_of(values, share), message.room());
  }
  job_.engine().start(exchange(shared_from_this(), group));
}

Task UpdateRound::exchange(std::shared_ptr<UpdateRound> self, std::size_t number) {
  const Communicator& workers = self->workers_;
  Group& group = self->groups_[number];
  Latch sent;
  const auto send_each = [&](bool is_mean) {
    for (int worker = 0; worker < workers.size(); ++worker) {
      if (worker == workers.me()) continue;
      const SizedMessage& message = is_mean ? *group.means[workers.me()] : *group.own[worker];
      const auto priority = static_cast<Priority>(self->id_.round);
      workers.transport().send(message.to(workers.peer(worker), self->id_of(number, is_mean), priority), sent);
      group.bytes_sent += message.content().size();
    }
  };
  send_each(/*is_mean=*/false);
  co_await group.parts_received;
  if (!self->is_pair()) {
    std::vector<float> mean(self->share_of(group, workers.me()).size());
    self->add_parts(group, 1.0 / workers.size(), mean);
    const auto has_news = [](const auto& part) { return part && !part->content().empty(); };
    const std::size_t size_bytes =
        group.has_news || std::ranges::any_of(group.parts, has_news) ? quantised_bytes(self->bits_, mean.size()) : 0;
    SizedMessage& message = *(group.means[workers.me()] = std::make_unique<SizedMessage>(size_bytes));
    message.set_size(size_bytes);
    if (size_bytes > 0) quantise(self->bits_, Fit::closest, workers.me(), mean, message.room());
    send_each(/*is_mean=*/true);
  }
  co_await group.means_received;
  group.has_come = true;
  co_await sent;
}

void UpdateRound::wait_until(const std::atomic<bool>& flag) {
  if (flag) return;
  const auto text = [&] { return fmt::format("the updates of round {}", id_.round + 1); };
  job_.engine().wait([&] { return flag.load(); }, {.channel = id_.channel, .describe = text, .step = id_.round + 1});
}

const std::vector<RoundNote>& UpdateRound::notes() {
  wait_until(has_notes_);
  return notes_;
}

void UpdateRound::wait_for(std::size_t group) { wait_until(groups_[group].has_come); }

void UpdateRound::add_decoded(const SizedMessage* message, int bits, double weight, std::span<float> sums) const {
  if (message == nullptr || message->content().empty()) return;
  if (message->content().size() != quantised_bytes(bits, sums.size())) throw Error("the workers' codes differ in size");
  add_dequantised(bits, message->content(), static_cast<float>(weight), sums);
}

void UpdateRound::add_parts(const Group& group, double weight, std::span<float> sums) const {
  const int me = workers_.me();
  const int owner = is_pair() ? 1 - me : me;
  for (int worker = 0; worker < workers_.size(); ++worker) {
    const SizedMessage* const part = worker == me ? group.own[owner].get() : group.parts[worker].get();
    add_decoded(part, worker == me ? bits_for(owner) : bits_, weight, sums);
  }
}

void UpdateRound::subtract_own(std::size_t group, std::span<float> sums) const {
  const Group& mine = groups_[group];
  for (int owner = 0; owner < workers_.size(); ++owner) {
    add_decoded(mine.own[owner].get(), bits_for(owner), -1, part_of(sums, share_of(mine, owner)));
  }
}

void UpdateRound::add_mean(std::size_t group, std::span<float> sums) const {
  const Group& mine = groups_[group];
  if (is_pair()) return add_parts(mine, 0.5, sums);
  for (int owner = 0; owner < workers_.size(); ++owner) {
    add_decoded(mine.means[owner].get(), bits_, 1, part_of(sums, share_of(mine, owner)));
  }
}

void UpdateRound::add_remainder(std::size_t group, std::span<float> sums) const {
  if (is_pair()) return;
  const Group& mine = groups_[group];
  const std::span<float> share = part_of(sums, share_of(mine, workers_.me()));
  add_parts(mine, 1, share);
  add_decoded(mine.means[workers_.me()].get(), bits_, -workers_.size(), share);
}

ByteString UpdateRound::save() {
  std::vector<RoundNote> saved_notes = notes();
  for (RoundNote& note : saved_notes) note.stops = false;
  ByteString saved = serialize(std::tie(bits_, saved_notes));
  for (std::size_t number = 0; number < groups_.size(); ++number) {
    wait_for(number);
    const Group& group = groups_[number];
    for (const Messages* messages : {&group.own, &group.parts, &group.means}) {
      for (const auto& each : *messages) write_bytes(saved, each ? each->content() : ConstBytes());
    }
  }
  return saved;
}

void UpdateRound::restore(ConstBytes saved) {
  ByteReader reader(saved);
  auto head = std::tie(bits_, notes_);
  deserialize_into(reader, head);
  for (Group& group : groups_) {
    for (Messages* messages : {&group.own, &group.parts, &group.means}) {
      for (std::unique_ptr<SizedMessage>& each : *messages) {
        const ConstBytes code = reader.read_bytes();
        each = std::make_unique<SizedMessage>(code.size());
        each->set_size(code.size());
        std::ranges::copy(code, each->room().begin());
      }
    }
    group.has_come = true;
  }
  has_notes_ = true;
}

}  // namespace poseidon

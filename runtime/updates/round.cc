#include "runtime/updates/round.h"

#include <fmt/core.h>

#include "core/code/quantiser.h"

namespace poseidon {
namespace {

/// An owner's code for its own share does not travel, so it can be a fine one.
constexpr int own_share_bits = 8;

}  // namespace

UpdateRound::UpdateRound(Job& job, Arithmetic& arithmetic, MessageId id, std::span<const Range> groups, int most_bits)
    : job_(job), arithmetic_(arithmetic), workers_(job.workers()), id_(id), most_bits_(most_bits) {
  for (const Range& range : groups) {
    Group& group = groups_.emplace_back();
    group.values = range;
    for (Messages* each : {&group.own, &group.parts, &group.means}) each->resize(workers_.size());
  }
}

Range UpdateRound::share_of(const Group& group, int owner) const {
  if (is_pair()) return {0, group.values.size()};
  const Range blocks = even_part(group.values.size() / quantised_block_values, workers_.size(), owner);
  return {blocks.begin * quantised_block_values, blocks.end * quantised_block_values};
}

std::span<float> UpdateRound::share_in(std::span<float> values, Range groups, std::size_t group, int owner) const {
  const Range share = share_of(groups_[group], owner);
  return values.subspan(groups_[group].values.begin - groups_[groups.begin].values.begin + share.begin, share.size());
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

void UpdateRound::encode(Range groups, std::span<float> values) {
  std::vector<RunToCode> runs;
  for (std::size_t group = groups.begin; group < groups.end; ++group) {
    for (int owner = 0; owner < workers_.size(); ++owner) {
      if (is_pair() && owner == workers_.me()) continue;
      const std::span<float> share = share_in(values, groups, group, owner);
      const std::size_t size_bytes =
          groups_[group].has_news || owner == workers_.me() ? quantised_bytes(bits_for(owner), share.size()) : 0;
      SizedMessage& message = *(groups_[group].own[owner] = std::make_unique<SizedMessage>(size_bytes));
      message.set_size(size_bytes);
      if (size_bytes > 0) runs.push_back({bits_for(owner), share, message.room()});
    }
  }
  arithmetic_.quantise(Fit::closest, workers_.me(), runs);
}

void UpdateRound::send(Range groups) {
  for (std::size_t group = groups.begin; group < groups.end; ++group) {
    job_.engine().start(exchange(shared_from_this(), group));
  }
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
    std::vector<RunToDecode> parts;
    for (int worker = 0; worker < workers.size(); ++worker) self->part_of(group, worker).add_to(parts, mean);
    // An owner's share is a small part of a GPU's work, which the host does while the next step runs.
    for (const auto& [bits, sums, code] : parts) {
      add_dequantised(bits, code, static_cast<float>(1.0 / workers.size()), sums);
    }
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

void UpdateRound::wait_for(Range groups) {
  for (std::size_t group = groups.begin; group < groups.end; ++group) wait_until(groups_[group].has_come);
}

std::uint64_t UpdateRound::bytes_sent(Range groups) const {
  std::uint64_t bytes = 0;
  for (std::size_t group = groups.begin; group < groups.end; ++group) bytes += groups_[group].bytes_sent;
  return bytes;
}

void UpdateRound::Code::add_to(std::vector<RunToDecode>& runs, std::span<float> sums) const {
  if (message == nullptr || message->content().empty()) return;
  if (message->content().size() != quantised_bytes(bits, sums.size())) throw Error("the workers' codes differ in size");
  runs.push_back({bits, sums, message->content()});
}

UpdateRound::Code UpdateRound::part_of(const Group& group, int worker) const {
  if (worker != workers_.me()) return {group.parts[worker].get(), bits_};
  const int owner = is_pair() ? 1 - worker : worker;
  return {group.own[owner].get(), bits_for(owner)};
}

template <class Choose>
void UpdateRound::add_shares(Range groups, double weight, std::span<float> sums, Choose choose) const {
  std::vector<RunToDecode> runs;
  for (std::size_t group = groups.begin; group < groups.end; ++group) {
    for (int owner = 0; owner < workers_.size(); ++owner) {
      const Code code = choose(groups_[group], owner);
      code.add_to(runs, share_in(sums, groups, group, owner));
    }
  }
  arithmetic_.add_dequantised(static_cast<float>(weight), runs);
}

void UpdateRound::add_parts(Range groups, double weight, std::span<float> sums) const {
  for (int worker = 0; worker < workers_.size(); ++worker) {
    add_shares(groups, weight, sums,
               [&](const Group& group, int owner) { return owner == workers_.me() ? part_of(group, worker) : Code(); });
  }
}

void UpdateRound::subtract_own(Range groups, std::span<float> sums) const {
  add_shares(groups, -1, sums, [&](const Group& group, int owner) {
    return Code{group.own[owner].get(), bits_for(owner)};
  });
}

void UpdateRound::add_mean(Range groups, std::span<float> sums) const {
  if (is_pair()) return add_parts(groups, 0.5, sums);
  add_shares(groups, 1, sums, [&](const Group& group, int owner) { return Code{group.means[owner].get(), bits_}; });
}

void UpdateRound::add_remainder(Range groups, std::span<float> sums) const {
  if (is_pair()) return;
  add_parts(groups, 1, sums);
  add_shares(groups, -workers_.size(), sums, [&](const Group& group, int owner) {
    return Code{owner == workers_.me() ? group.means[owner].get() : nullptr, bits_};
  });
}

ByteString UpdateRound::save() {
  std::vector<RoundNote> saved_notes = notes();
  for (RoundNote& note : saved_notes) note.stops = false;
  ByteString saved = serialize(std::tie(bits_, saved_notes));
  for (std::size_t number = 0; number < groups_.size(); ++number) {
    wait_for({number, number + 1});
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

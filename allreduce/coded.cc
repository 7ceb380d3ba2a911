// The values are cut into one chunk for each worker, as for the ring, and each chunk into runs. A *slice* is one run of
// every chunk. The *lanes* take the slices in turn, so that the link has work while one of them waits.
#include <algorithm>
#include <deque>

#include "allreduce/algorithms.h"
#include "core/transport/sized_message.h"

namespace poseidon {
namespace {

/// The lanes together hold about so much of one chunk's code, but there are two even for a GPU's large runs.
constexpr std::size_t open_code_bytes = mebibyte;

class CodedAllreduce {
 public:
  CodedAllreduce(const Communicator& workers, const Round& round, std::size_t count, Coder& coder,
                 std::uint64_t& bytes_sent)
      : workers_(workers), round_(round), count_(count), coder_(coder), bytes_sent_(bytes_sent) {}

  Task run_lane() {
    const std::size_t chunk_values = is_pair() ? count_ : (count_ + workers_.size() - 1) / workers_.size();
    while (next_slice_ * coder_.message_values() < chunk_values) {
      Task slice = is_pair() ? swap(next_slice_++) : reduce_and_gather(next_slice_++);
      co_await slice;
    }
  }

 private:
  /// The messages of one of a slice's two stages.
  struct Stage {
    MessageId id;
    std::deque<SizedMessage> messages = {};
    std::vector<SizedMessage*> by_worker = {};
    Latch received = {};

    [[nodiscard]] std::vector<ConstBytes> codes() const {
      std::vector<ConstBytes> all;
      for (const SizedMessage* each : by_worker) all.push_back(each != nullptr ? each->content() : ConstBytes());
      return all;
    }
  };

  [[nodiscard]] bool is_pair() const { return workers_.size() == 2; }

  [[nodiscard]] Range run_of(Range chunk, std::size_t slice) const {
    const std::size_t run_values = coder_.message_values();
    const std::size_t begin = std::min(chunk.end, chunk.begin + slice * run_values);
    return {begin, std::min(chunk.end, begin + run_values)};
  }

  SizedMessage& add_message(Stage& stage, Range range) {
    stage.by_worker.resize(workers_.size());
    return stage.messages.emplace_back(coder_.most_bytes(range.size()), &workers_.transport().spare_buffers());
  }
  void receive(Stage& stage, int worker, Range range) {
    SizedMessage& message = add_message(stage, range);
    stage.by_worker[worker] = &message;
    workers_.transport().receive(eager(message.from(workers_.peer(worker), stage.id)), stage.received);
  }
  void send(const Stage& stage, int worker, const SizedMessage& message, Latch& sent) {
    workers_.transport().send(eager(message.to(workers_.peer(worker), stage.id, round_.priority)), sent);
    bytes_sent_ += message.content().size();
  }
  SizedMessage& encode_own(Stage& stage, Range range) {
    SizedMessage& message = add_message(stage, range);
    message.set_size(coder_.encode(range, message.room()));
    return message;
  }

  /// Two workers send each other all values. That takes no more bytes, and no mean has to be coded.
  Task swap(std::size_t slice) {
    const Range range = run_of({0, count_}, slice);
    const int me = workers_.me();
    Stage stage{round_.id.plus(slice)};
    Latch sent;
    if (round_.contributes(me)) {
      SizedMessage& own = encode_own(stage, range);
      stage.by_worker[me] = &own;
      co_await coder_.finish();
      send(stage, 1 - me, own, sent);
    }
    co_await round_.roll_call;
    if (round_.contributes(1 - me)) receive(stage, 1 - me, range);
    co_await stage.received;
    coder_.take_mean(range, stage.codes());
    co_await coder_.finish();
    co_await sent;
  }

  Task reduce_and_gather(std::size_t slice) {
    const auto run_at = [&](int position) { return run_of(even_part(count_, workers_.size(), position), slice); };
    const int own_position = workers_.ring_position();
    const Range own = run_at(own_position);
    Stage parts{round_.id.plus(2 * slice)};
    Stage means{round_.id.plus(2 * slice + 1)};
    Latch sent;
    for (int position = 0; position < workers_.size(); ++position) {
      if (position == own_position || !round_.contributes(workers_.me())) continue;
      const SizedMessage& part = encode_own(parts, run_at(position));
      co_await coder_.finish();
      send(parts, workers_.in_ring(position), part, sent);
    }
    co_await round_.roll_call;
    for (int position = 0; position < workers_.size(); ++position) {
      const int worker = workers_.in_ring(position);
      if (position == own_position) continue;
      if (round_.contributes(worker)) receive(parts, worker, own);
      receive(means, worker, run_at(position));
    }
    co_await parts.received;
    SizedMessage& mean = add_message(means, own);
    mean.set_size(coder_.encode_mean(own, parts.codes(), mean.room()));
    co_await coder_.finish();
    for (int worker = 0; worker < workers_.size(); ++worker) {
      if (worker != workers_.me()) send(means, worker, mean, sent);
    }
    co_await means.received;
    coder_.keep_mean(own, mean.content());
    for (int position = 0; position < workers_.size(); ++position) {
      const SizedMessage* theirs = means.by_worker[workers_.in_ring(position)];
      if (theirs != nullptr) coder_.decode_mean(run_at(position), theirs->content());
    }
    co_await coder_.finish();
    co_await sent;
  }

  const Communicator& workers_;
  const Round& round_;
  std::size_t count_;
  Coder& coder_;
  std::uint64_t& bytes_sent_;
  std::size_t next_slice_ = 0;
};

}  // namespace

Task coded_allreduce(const Communicator& workers, const Round& round, std::size_t count, Coder& coder,
                     std::uint64_t& bytes_sent) {
  CodedAllreduce allreduce(workers, round, count, coder, bytes_sent);
  const std::size_t run_values = coder.message_values();
  // Workers may have different numbers of lanes: the first slice that is not finished is open on all.
  const std::size_t open_bytes = open_code_bytes + workers.transport().flight_bytes();
  const std::size_t open_runs = std::max<std::size_t>(open_bytes / coder.most_bytes(run_values), 1);
  const std::size_t lanes = std::min(open_runs, count / run_values) + 1;
  Latch done;
  for (std::size_t lane = 0; lane < lanes; ++lane) workers.transport().executor().spawn(allreduce.run_lane(), done);
  co_await done;
}

}  // namespace poseidon

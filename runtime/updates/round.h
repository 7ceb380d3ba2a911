// The traffic of one *round* of updates. The weights lie side by side, and are cut into *groups*. For each group, every
// worker sends a code or nothing, and all get the mean. Two workers send each other all of it. Among more, each owns a
// share of the group: it gets the others' codes for that, and sends them a code of the mean.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "core/math/tensor_view.h"
#include "core/transport/sized_message.h"
#include "runtime/job/job.h"

namespace poseidon {

/// What a worker tells all others with its codes.
struct RoundNote {
  std::int64_t samples = 0;  ///< Since its last round.
  bool wants_to_settle = false;
  bool has_finished = false;
  bool stops = false;
  std::vector<std::uint16_t> probes = {};  ///< See gain.h.
  std::string text = {};                   ///< The adapter's.

  static auto fields(auto& self) {
    return std::tie(self.samples, self.wants_to_settle, self.has_finished, self.stops, self.probes, self.text);
  }
};

/// For one caller. Its tasks keep it alive. A range of groups comes with all their values, on the arithmetic's device.
class UpdateRound : public std::enable_shared_from_this<UpdateRound> {
 public:
  /// The groups are whole blocks of the code. No code has more than `most_bits` a value.
  UpdateRound(Job& job, Arithmetic& arithmetic, MessageId id, std::span<const Range> groups, int most_bits);

  /// Grants the others' messages. That comes a round ahead, so that they leave without waiting for a round trip.
  void open();
  /// This comes first, and then each group.
  void send_note(const RoundNote& note, int bits);
  /// Without news nothing of a group leaves, but an owner still adds its own share to the others' news.
  void note_news(std::size_t group) { groups_[group].has_news = true; }
  /// It overwrites the values.
  void encode(Range groups, std::span<float> values);
  /// Once the arithmetic has finished that.
  void send(Range groups);

  /// Once they have come. By worker.
  [[nodiscard]] const std::vector<RoundNote>& notes();
  void wait_for(Range groups);
  [[nodiscard]] std::uint64_t bytes_sent(Range groups) const;

  // These add to the groups' values. All but the first need the groups to have come.

  void subtract_own(Range groups, std::span<float> sums) const;
  void add_mean(Range groups, std::span<float> sums) const;
  /// What the code of the mean has rounded away in this worker's share, times the number of workers. If the owner adds
  /// that to its weights, the mean of all replicas has lost nothing.
  void add_remainder(Range groups, std::span<float> sums) const;

  /// Waits for all of it. `restore` stands in for the sending, in a round that is not opened.
  [[nodiscard]] ByteString save();
  void restore(ConstBytes saved);

 private:
  /// One for each worker, or null.
  using Messages = std::vector<std::unique_ptr<SizedMessage>>;

  struct Code {
    const SizedMessage* message = nullptr;
    int bits = 0;

    /// Unless it is empty.
    void add_to(std::vector<RunToDecode>& runs, std::span<float> sums) const;
  };

  struct Group {
    Range values;
    Messages own = {};    ///< By owner.
    Messages parts = {};  ///< The others', for this worker's share.
    Messages means = {};  ///< By owner.
    Latch parts_received = {};
    Latch means_received = {};
    bool has_news = false;
    std::uint64_t bytes_sent = 0;
    std::atomic<bool> has_come = false;
  };

  [[nodiscard]] bool is_pair() const { return workers_.size() == 2; }
  [[nodiscard]] Range share_of(const Group& group, int owner) const;
  [[nodiscard]] int bits_for(int owner) const;
  [[nodiscard]] MessageId id_of(std::size_t group, bool is_mean) const {
    return id_.plus(1 + 2 * group + (is_mean ? 1 : 0));
  }
  /// An owner's share of one of the groups, among all their values.
  [[nodiscard]] std::span<float> share_in(std::span<float> values, Range groups, std::size_t group, int owner) const;
  /// A worker's code for the share that this one adds up.
  [[nodiscard]] Code part_of(const Group& group, int worker) const;
  /// Adds the code that `choose(group, owner)` returns for each share.
  template <class Choose>
  void add_shares(Range groups, double weight, std::span<float> sums, Choose choose) const;
  void add_parts(Range groups, double weight, std::span<float> sums) const;
  void wait_until(const std::atomic<bool>& flag);

  static Task receive(std::shared_ptr<UpdateRound> self);
  static Task exchange_notes(std::shared_ptr<UpdateRound> self, ByteString mine);
  static Task exchange(std::shared_ptr<UpdateRound> self, std::size_t number);

  Job& job_;
  Arithmetic& arithmetic_;
  const Communicator& workers_;
  MessageId id_;
  int most_bits_;
  int bits_ = 0;
  std::deque<Group> groups_;
  Latch note_sent_;
  std::vector<RoundNote> notes_;
  std::atomic<bool> has_notes_ = false;
};

}  // namespace poseidon

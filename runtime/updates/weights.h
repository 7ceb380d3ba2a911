// A worker's trained weights, as the sum of two parts. The *shared* weights hold all means that have come, in float32,
// and have the same bits on every worker. The *lead* is what this worker has done beyond them. It is about as large as
// two updates, so bfloat16 will do. What differs from that sum in the program's tensor is the program's doing.
#pragma once

#include <poseidon/tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/math/half.h"
#include "core/math/tensor_view.h"

namespace poseidon {

class SplitWeights {
 public:
  struct Member {
    std::string name;
    DType dtype = DType::float32;
    Range values;  ///< Each starts a block of the code, so that no noise goes from one to another.
    /// While the program's tensor holds the shared weights alone, as it does for an evaluation: its checksum.
    std::optional<std::uint64_t> shown = {};
    double update_square = 0;  ///< The squared length of the last update.
    bool has_optimizer = false;
  };
  /// Takes values from a place in the whole on, and may change them.
  using Visitor = std::function<void(std::size_t first, std::span<float> values)>;

  /// They start as the shared weights.
  explicit SplitWeights(std::span<const std::pair<std::string, Tensor>> tensors);

  [[nodiscard]] std::size_t count() const { return shared_.size(); }
  /// Whether the program has replaced any weights, as by loading them. All its tensors are then left alone.
  [[nodiscard]] bool are_replaced() const { return are_replaced_; }
  std::vector<Member>& members() { return members_; }
  [[nodiscard]] std::span<float> shared(Range range) { return std::span(shared_).subspan(range.begin, range.size()); }
  [[nodiscard]] std::span<BFloat16> lead(Range range) { return std::span(lead_).subspan(range.begin, range.size()); }
  /// Zeroes those of a range's values that lie between the members. A code leaves its noise there too.
  void clear_gaps(Range range, std::span<float> values) const;

  // `data` is the program's tensor.

  /// Takes what the program has written as a part of the lead, and returns whether there was any such thing. A tensor
  /// that was shown gets its lead back.
  bool note_writes(Member& member, void* data);
  /// The tensor has changed by an update, and by nothing else. `adjust` sees that before it is added to the lead.
  void note_update(Member& member, const void* data, const Visitor& adjust);
  void write(Member& member, void* data);
  /// It leaves a tensor that the program has written to as it is.
  void show(Member& member, void* data);
  /// Adds the lead to the shared weights, or else gives them the values that have replaced them.
  void merge(Member& member, const void* data);
  /// After `merge`, once the shared weights are equal again.
  void drop_leads();

 private:
  /// Visits what the tensor holds beyond the weights, a tile at a time.
  void for_each_change(const Member& member, const void* data, const Visitor& visit);
  [[nodiscard]] double squared_change(const Member& member, const void* data);
  void overwrite(Member& member, void* data);
  void add_up(Range tile, std::span<float> sum);

  std::vector<Member> members_;
  std::vector<float> shared_;
  std::vector<BFloat16> lead_;
  bool are_replaced_ = false;
};

std::uint64_t checksum_of(const SplitWeights::Member& member, const void* data);

}  // namespace poseidon

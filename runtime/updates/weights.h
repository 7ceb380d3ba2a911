// A worker's trained weights, as the sum of two parts. The *shared* weights hold all means that have come, in float32,
// and have the same bits on every worker. The *lead* is what this worker has done beyond them. It is about as large as
// two updates, so bfloat16 will do. What differs from that sum in the program's tensor is the program's doing.
#pragma once

#include <poseidon/tensor.h>

#include <string>
#include <vector>

#include "core/math/tensor_view.h"
#include "runtime/job/job.h"

namespace poseidon {

/// Both parts are on the tensors' device. A call that takes places returns when that has done its work.
class SplitWeights {
 public:
  struct Member {
    std::string name;
    DType dtype = DType::float32;
    Range values;  ///< Each starts a block of the code, so that no noise goes from one to another.
    /// Whether the program's tensor was last given the shared weights alone, as it is for an evaluation.
    bool is_shown = false;
    double update_square = 0;  ///< The squared length of the last update.
    bool has_optimizer = false;
  };

  /// Where the program's tensor for a member is now.
  struct Place {
    std::size_t member = 0;
    void* data = nullptr;
  };
  using Places = std::span<const Place>;

  /// Some of a tensor's values, by their range in the whole.
  struct Part {
    Place place;
    Range values;
    float factor = 1;
  };

  /// They start as the shared weights.
  SplitWeights(Job& job, Device& device, std::span<const std::pair<std::string, Tensor>> tensors);

  [[nodiscard]] std::size_t count() const { return shared_.bytes().size() / sizeof(float); }
  /// Whether the program has replaced any weights, as by loading them. All its tensors are then left alone.
  [[nodiscard]] bool are_replaced() const { return are_replaced_; }
  std::vector<Member>& members() { return members_; }
  [[nodiscard]] std::span<float> shared(Range range) const;
  [[nodiscard]] Tensor lead(Range range) const;
  /// Zeroes those of a range's values that lie between the members. A code leaves its noise there too.
  void clear_gaps(Range range, std::span<float> values) const;

  /// Takes what the program has written as a part of the lead, and returns the members with any such thing. A tensor
  /// that was shown gets its lead back.
  std::vector<std::size_t> note_writes(Places places);
  /// The parts have changed by an update, and by nothing else. That is added to the lead, times their factors. Returns
  /// the squared length of what each has added, and then the update itself at each probe, which is a single value.
  std::pair<std::vector<double>, std::vector<double>> note_updates(std::span<const Part> parts,
                                                                   std::span<const Part> probes);
  void write(Places places);
  /// It leaves a tensor that the program has written to as it is.
  void show(Places places);
  /// Gives a member the parts that it had when it was shown, if its tensor still holds those shared weights.
  bool restore(Place place, ConstBytes saved_shared, ConstBytes saved_lead);
  /// Adds the leads to the shared weights, or else gives those the values that have replaced them.
  void merge(Places places);
  /// After `merge`, once the shared weights are equal again.
  void drop_leads();

 private:
  [[nodiscard]] Part whole(Place place) const { return {place, members_.at(place.member).values}; }
  [[nodiscard]] Tensor tensor_at(Place place) const;
  void apply(SplitAction action, std::span<const Part> parts, std::span<double> results = {});
  /// Unless there are no parts, it waits for the results.
  std::vector<double> results_of(SplitAction action, std::span<const Part> parts);
  void read_shared(Place place);
  void finish() { job_.finish_arithmetic(device_); }

  Job& job_;
  Device& device_;
  Arithmetic& arithmetic_;
  std::vector<Member> members_;
  Buffer shared_{device_.memory()};
  Buffer lead_{device_.memory()};
  bool are_replaced_ = false;
};

}  // namespace poseidon

#pragma once

#include <poseidon/tensor.h>

#include <span>
#include <vector>

#include "core/buffer.h"

namespace poseidon {

/// Some tensors side by side in one buffer, so that they travel as one message.
class Parcel {
 public:
  /// The sender's side: copies the tensors.
  void pack(std::span<const ConstTensor> tensors);
  /// The tensors' types and shapes.
  [[nodiscard]] Note label() const;
  /// The receiver's side: makes room for what the label describes.
  void prepare(ConstBytes label);

  [[nodiscard]] Bytes bytes() const { return memory_.bytes(); }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }

 private:
  void lay_out();

  Buffer memory_;
  std::vector<Tensor> tensors_;
};

}  // namespace poseidon

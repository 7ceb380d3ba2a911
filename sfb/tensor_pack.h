// Some tensors side by side in one buffer on a device, so that they travel as one message.
#pragma once

#include <poseidon/tensor.h>

#include <span>
#include <vector>

#include "core/base/buffer.h"
#include "core/device/device.h"

namespace poseidon {

class TensorPack {
 public:
  explicit TensorPack(Device& device) : device_(&device), memory_(device.memory()) {}

  /// The sender's side: copies the tensors.
  void pack(std::span<const ConstTensor> tensors);
  void drop_last() { tensors_.pop_back(); }
  /// The tensors' types and shapes.
  [[nodiscard]] ByteString layout() const;
  /// The receiver's side: makes room for what the layout describes.
  Task allocate(ConstBytes layout);

  [[nodiscard]] Bytes bytes() const { return memory_.bytes().first(size_bytes()); }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }

 private:
  [[nodiscard]] std::size_t size_bytes() const;
  void lay_out();

  Device* device_;
  Buffer memory_;
  std::vector<Tensor> tensors_;
};

/// What the workers say of their packs in a roll call.
struct Layouts {
  const Gate& known;
  const std::vector<ConstBytes>& by_worker;
};

/// Worker k's `packs[k]` goes to all the others. Only over NCCL does this worker's own wait for the layouts.
Task allgather_packs(const Communicator& workers, Device& device, MessageId id, Priority priority,
                     std::vector<TensorPack>& packs, const Layouts& layouts, std::uint64_t& bytes_sent);

}  // namespace poseidon

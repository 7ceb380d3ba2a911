// What a coded allreduce does to the values: a coder turns runs of one tensor into codes, and codes into means.
#pragma once

#include <memory>
#include <span>

#include "core/device/arithmetic.h"
#include "core/math/tensor_view.h"
#include "core/scheme/scheme_type.h"

namespace poseidon {

/// `codes` has an entry for each worker, which is empty if that worker has sent none. The encoders return how much of
/// `code` they have used. The codes and the values are there only after `finish`.
class Coder {
 public:
  virtual ~Coder() = default;

  /// The size of the runs, which is the same on all workers.
  [[nodiscard]] virtual std::size_t message_values() const { return coded_run_values; }
  [[nodiscard]] virtual std::size_t most_bytes(std::size_t count) const = 0;
  virtual std::size_t encode(Range range, Bytes code) = 0;
  /// Replaces the values with the mean of the codes, this worker's own among them.
  virtual void take_mean(Range range, std::span<const ConstBytes> codes) = 0;
  /// For the owner of a run, whose own values are not among the codes.
  virtual std::size_t encode_mean(Range range, std::span<const ConstBytes> codes, Bytes code) = 0;
  /// Gives that owner what `decode_mean` gives the others, unless it has that already.
  virtual void keep_mean(Range /*range*/, ConstBytes /*code*/) {}
  virtual void decode_mean(Range range, ConstBytes code) = 0;
  virtual Task finish() { co_return; }
};

/// For float32 and bfloat16, in host memory. The mean has the bits that it would have without any code.
std::unique_ptr<Coder> make_packer(const Communicator& workers, const Round& round, Tensor values, Packing packing);

/// `error` is what this worker has rounded away so far, and still owes to the mean. It is on the values' device.
std::unique_ptr<Coder> make_quantiser(const Communicator& workers, const Round& round, Arithmetic& arithmetic,
                                      Tensor values, int bits, std::span<float> error);

}  // namespace poseidon

// What compression has not sent yet. It belongs to the job's state, so a checkpoint takes it along, beside the
// program's own tensors. docs/checkpoints.md lists the names.
#pragma once

#include <poseidon/checkpoint.h>

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/device/device.h"
#include "core/settings/compression.h"
#include "core/settings/config.h"

namespace poseidon {

/// What a lossy code has rounded away of one gradient.
struct ErrorBuffer {
  Device& device;
  Buffer buffer{device.memory()};

  [[nodiscard]] std::span<float> values() const {
    return {reinterpret_cast<float*>(buffer.bytes().data()), buffer.bytes().size() / sizeof(float)};
  }
};
using CarriedError = std::shared_ptr<ErrorBuffer>;

class Carried {
 public:
  /// The kinds of tensors. Each but the last two has one for every parameter.
  static constexpr std::string_view error = "error/";
  static constexpr std::string_view shared = "shared/";
  static constexpr std::string_view lead = "lead/";
  static constexpr std::string_view round = "round";
  static constexpr std::string_view compression = "compression";

  using Add = std::function<void(std::string_view kind, const std::string& name, Device& device, const Tensor& values)>;
  using Describe = std::function<void(const Add&)>;

  /// A checkpoint's, or else zeros. It is saved for as long as it lives. Models may have equal names.
  CarriedError new_error(const std::string& name, std::size_t count, Device& device,
                         const std::function<void(ConstBytes, Bytes)>& upload);
  /// Each save asks it for more tensors, for as long as it lives.
  void follow(const std::shared_ptr<Describe>& describe) { describe_ = describe; }

  /// The views last until the next step, and for as long as what `on_host` has returned.
  void add_to(Checkpoint& checkpoint, const Config& config, Compression current,
              const std::function<Bytes(Device&, Bytes)>& on_host);
  /// The compression that the checkpoint was saved under, if its setting was the same.
  static std::optional<Compression> compression_in(const Checkpoint& checkpoint, const Config& config);
  /// Takes its tensors out. If the checkpoint is not this worker's own, each of the `workers` gets an equal part of
  /// what all had carried.
  void take_from(Checkpoint& checkpoint, int workers);

  /// The bytes that the checkpoint had, if any.
  [[nodiscard]] const std::vector<std::byte>* resumed(std::string_view kind, const std::string& name = {}) const;
  void forget_resumed(bool keeps_errors = false);

 private:
  struct Kept {
    ConstTensor form;
    std::vector<std::byte> bytes;
  };

  std::map<std::string, std::weak_ptr<ErrorBuffer>> errors_;
  std::weak_ptr<Describe> describe_;
  std::map<std::string, Kept> resumed_;
  std::array<double, 3> saved_{};  ///< The ratio, or 0 for "auto", and the bits and the period.
};

}  // namespace poseidon

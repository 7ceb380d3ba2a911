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

#include "core/settings/compression.h"
#include "core/settings/config.h"

namespace poseidon {

/// What a lossy code has rounded away of one gradient.
using CarriedError = std::shared_ptr<std::vector<float>>;

class Carried {
 public:
  /// The kinds of tensors. Each but the last two has one for every parameter.
  static constexpr std::string_view error = "error/";
  static constexpr std::string_view shared = "shared/";
  static constexpr std::string_view lead = "lead/";
  static constexpr std::string_view shown = "shown/";
  static constexpr std::string_view round = "round";
  static constexpr std::string_view compression = "compression";

  using Add = std::function<void(std::string_view kind, const std::string& name, const ConstTensor& values)>;
  using Describe = std::function<void(const Add&)>;

  /// A checkpoint's, or else zeros. It is saved for as long as it lives. Models may have equal names.
  CarriedError new_error(const std::string& name, std::size_t count);
  /// Each save asks it for more tensors, for as long as it lives.
  void follow(const std::shared_ptr<Describe>& describe) { describe_ = describe; }

  /// The views last until the next step.
  void add_to(Checkpoint& checkpoint, const Config& config, Compression current);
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

  std::map<std::string, std::weak_ptr<std::vector<float>>> errors_;
  std::weak_ptr<Describe> describe_;
  std::map<std::string, Kept> resumed_;
  std::array<double, 3> saved_{};  ///< The ratio, or 0 for "auto", and the bits and the period.
};

}  // namespace poseidon

// Reads the images and their labels.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "worker/base/extent.h"

namespace worker {

/// Labelled images, one byte a value.
struct Samples {
  Extent extent;
  std::vector<std::uint8_t> pixels;
  std::vector<std::uint8_t> labels;
  std::string label_source;  ///< For messages.

  [[nodiscard]] std::int64_t count() const { return static_cast<std::int64_t>(labels.size()); }

  /// Writes the chosen images, scaled to [0, 1], to the start of `images`, and their labels to `chosen_labels`.
  void gather(std::span<const std::uint32_t> chosen, std::span<float> images,
              std::vector<std::uint8_t>& chosen_labels) const;

  /// Throws unless a model with this many outputs has one for every label.
  void check_labels(std::int64_t classes) const;

  [[nodiscard]] std::uint32_t checksum() const;
};

struct Dataset {
  Samples train;
  Samples test;
};

/// Reads the IDX or CIFAR-10 files in a folder; with an empty name, Debian's Fashion-MNIST.
Dataset read_dataset(const std::string& folder);

}  // namespace worker

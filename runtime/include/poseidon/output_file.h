// A file for a job's results, such as its weights.
#pragma once

#include <poseidon/checkpoint.h>

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <string>

namespace poseidon {

/// The file is replaced whole or not at all, whenever the process or its host dies. A link is followed.
class POSEIDON_API OutputFile {
 public:
  /// Throws if the file could not be written now, so that no training is lost to a mistyped path. The text of every
  /// Error opens with `complaint`, as in "cannot save the weights". The program may change its folder afterwards.
  OutputFile(const std::string& path, std::string complaint);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  void write(const std::function<void(std::ostream&)>& print) const;
  void write_safetensors(const NamedTensors& tensors) const;

 private:
  std::filesystem::path path_;
  std::string complaint_;
};

}  // namespace poseidon

#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace worker {

/// A file that is replaced whole or not at all.
class OutputFile {
 public:
  /// Throws if the file could not be written, so that no training is lost to a mistyped path.
  OutputFile(const std::string& flag, const std::string& path);

  void write(const std::vector<std::span<const std::byte>>& parts) const;

  bool operator==(const OutputFile& other) const { return target_ == other.target_; }

 private:
  [[nodiscard]] std::string write_temporary(const std::vector<std::span<const std::byte>>& parts) const;
  [[noreturn]] void give_up(const std::string& temporary) const;

  std::string label_;
  std::string target_;
};

}  // namespace worker

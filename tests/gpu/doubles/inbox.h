// How the ranks of the NCCL double reach each other: each has a folder, into which all put their letters as files.
// A letter is the reader's to delete, so it outlives a writer that has finished.
#pragma once

#include <cstdint>
#include <string>

#include "core/base/bytes.h"

namespace poseidon::doubles {

class Inbox {
 public:
  /// `prefix` is a path that all the ranks share. A failure of the file system ends the process.
  Inbox(std::string prefix, int rank, int ranks);
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox() { close(); }

  [[nodiscard]] bool are_all_open() const;
  /// To every rank that is still there, this one too.
  void post(std::uint64_t number, ConstBytes head, ConstBytes body) const;
  [[nodiscard]] bool has_all(std::uint64_t number) const;
  [[nodiscard]] ByteString take(std::uint64_t number, int writer) const;
  void close() const;

 private:
  [[nodiscard]] std::string folder_of(int rank) const;
  [[nodiscard]] std::string path_of(std::uint64_t number, int writer, int reader) const;

  std::string prefix_;
  int rank_;
  int ranks_;
};

}  // namespace poseidon::doubles

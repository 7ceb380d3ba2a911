#include "tests/gpu/doubles/inbox.h"

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "tests/gpu/doubles/settings.h"

namespace poseidon::doubles {
namespace {

void insist(bool has_worked, const std::string& path) {
  if (has_worked) return;
  complain("NCCL", path + ": " + std::strerror(errno));
  std::abort();
}

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

}  // namespace

Inbox::Inbox(std::string prefix, int rank, int ranks) : prefix_(std::move(prefix)), rank_(rank), ranks_(ranks) {
  insist(mkdir(folder_of(rank_).c_str(), 0700) == 0, folder_of(rank_));
}

bool Inbox::are_all_open() const {
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!exists(folder_of(rank))) return false;
  }
  return true;
}

void Inbox::post(std::uint64_t number, ConstBytes head, ConstBytes body) const {
  const std::string own = path_of(number, rank_, rank_);
  std::FILE* file = std::fopen(own.c_str(), "wxe");
  insist(file != nullptr, own);
  for (const ConstBytes part : {head, body}) {
    insist(part.empty() || std::fwrite(part.data(), part.size(), 1, file) == 1, own);
  }
  insist(std::fclose(file) == 0, own);
  for (int reader = 0; reader < ranks_; ++reader) {
    insist(reader == rank_ || link(own.c_str(), path_of(number, rank_, reader).c_str()) == 0 || errno == ENOENT, own);
  }
}

bool Inbox::has_all(std::uint64_t number) const {
  for (int writer = 0; writer < ranks_; ++writer) {
    if (!exists(path_of(number, writer, rank_))) return false;
  }
  return true;
}

ByteString Inbox::take(std::uint64_t number, int writer) const {
  const std::string path = path_of(number, writer, rank_);
  std::FILE* file = std::fopen(path.c_str(), "re");
  struct stat facts {};
  insist(file != nullptr && fstat(fileno(file), &facts) == 0, path);
  ByteString letter(facts.st_size);
  insist(std::fread(letter.data(), letter.size(), 1, file) == 1, path);
  std::fclose(file);
  unlink(path.c_str());
  return letter;
}

void Inbox::close() const {
  const std::string folder = folder_of(rank_);
  // A letter may come while the folder is being emptied.
  while (rmdir(folder.c_str()) != 0 && errno == ENOTEMPTY) {
    DIR* listing = opendir(folder.c_str());
    insist(listing != nullptr, folder);
    while (const dirent* entry = readdir(listing)) unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
  }
}

std::string Inbox::folder_of(int rank) const { return prefix_ + "." + std::to_string(rank); }

std::string Inbox::path_of(std::uint64_t number, int writer, int reader) const {
  return folder_of(reader) + "/" + std::to_string(number) + "." + std::to_string(writer);
}

}  // namespace poseidon::doubles

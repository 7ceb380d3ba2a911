#include "launcher/ship/version.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <tuple>

namespace poseidon::launcher {
namespace {

Version unreadable() { return {Version::Kind::other, std::generic_category().message(errno)}; }

/// A large file takes long enough to read for someone to write over its start, or to put another in its place.
bool is_untouched(const std::filesystem::path& path, const struct stat& before) {
  const auto stamp = [](const struct stat& of) {
    return std::tuple(of.st_ino, of.st_size, of.st_mtim.tv_sec, of.st_mtim.tv_nsec);
  };
  struct stat now {};
  return lstat(path.c_str(), &now) == 0 && stamp(now) == stamp(before);
}

Version version_of_file(const std::filesystem::path& path, const Pulse& pulse) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) return unreadable();
  if (static_cast<std::uintmax_t>(status.st_size) > most_shipped_bytes)
    return {Version::Kind::other, "It is too large"};

  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit(hash.get(), EVP_sha256());
  std::array<char, 65536> chunk;
  for (ssize_t size = 0; (size = read(file.get(), chunk.data(), chunk.size())) != 0; pulse()) {
    if (size < 0) return unreadable();
    EVP_DigestUpdate(hash.get(), chunk.data(), size);
  }
  if (!is_untouched(path, status)) return {Version::Kind::other, "It is being written"};
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (EVP_DigestFinal(hash.get(), digest.data(), nullptr) != 1) return {Version::Kind::other, "OpenSSL has no SHA-256"};
  return {Version::Kind::file, fmt::format("{:02x}", fmt::join(digest, "")), (status.st_mode & S_IXUSR) != 0};
}

}  // namespace

std::string parent_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return path.substr(0, slash == std::string::npos ? 0 : slash);
}

Version::Kind kind_at(const std::filesystem::path& root, const std::string& path) {
  using Kind = Version::Kind;
  if (const std::string parent = parent_of(path); !parent.empty() && kind_at(root, parent) != Kind::folder)
    return Kind::none;
  struct stat status {};
  if (lstat((root / path).c_str(), &status) != 0) return errno == ENOENT ? Kind::none : Kind::other;
  if (S_ISDIR(status.st_mode)) return Kind::folder;
  if (S_ISREG(status.st_mode)) return Kind::file;
  return S_ISLNK(status.st_mode) ? Kind::link : Kind::other;
}

Version version_at(const std::filesystem::path& root, const std::string& path, const Pulse& pulse) {
  pulse();
  const Version::Kind kind = kind_at(root, path);
  if (kind == Version::Kind::file) return version_of_file(root / path, pulse);
  if (kind == Version::Kind::link) return {kind, std::filesystem::read_symlink(root / path)};
  return {kind, kind == Version::Kind::other ? "It is out of reach, or is no ordinary file" : ""};
}

}  // namespace poseidon::launcher

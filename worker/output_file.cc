#include "worker/output_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>

#include "worker/base/fail.h"

namespace worker {

OutputFile::OutputFile(const std::string& flag, const std::string& path) : label_(flag + " " + path) {
  namespace fs = std::filesystem;
  std::error_code error;
  // Renaming over a device or a link would replace it, not write to it.
  if (fs::exists(path, error) && !fs::is_regular_file(path)) fail("{}: not a regular file", label_);
  if (!error) target_ = fs::weakly_canonical(fs::absolute(path), error).string();
  if (error) fail("{}: cannot be written: {}", label_, error.message());
  std::remove(write_temporary({}).c_str());
}

void OutputFile::write(const std::vector<std::span<const std::byte>>& parts) const {
  const std::string temporary = write_temporary(parts);
  if (std::rename(temporary.c_str(), target_.c_str()) != 0) give_up(temporary);
}

std::string OutputFile::write_temporary(const std::vector<std::span<const std::byte>>& parts) const {
  std::string temporary = fmt::format("{}.{}.tmp", target_, getpid());
  const auto close = [](std::FILE* stream) { std::fclose(stream); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(temporary.c_str(), "wbx"), close);
  if (!file) give_up(temporary);
  for (const std::span<const std::byte> part : parts) {
    if (std::fwrite(part.data(), 1, part.size(), file.get()) != part.size()) give_up(temporary);
  }
  if (std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0) give_up(temporary);
  return temporary;
}

void OutputFile::give_up(const std::string& temporary) const {
  const std::string cause = std::generic_category().message(errno);
  std::remove(temporary.c_str());
  fail("{}: cannot be written: {}", label_, cause);
}

}  // namespace worker

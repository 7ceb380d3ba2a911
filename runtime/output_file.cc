#include <poseidon/output_file.h>

#include "core/base/atomic_file.h"
#include "runtime/checkpoint/checkpoint_format.h"

namespace poseidon {

OutputFile::OutputFile(const std::string& path, std::string complaint) : complaint_(std::move(complaint)) {
  try {
    path_ = weakly_canonical(std::filesystem::absolute(path));
    // That leaves a link as it is if its target is yet to be made.
    if (is_symlink(path_)) path_ = weakly_canonical(path_.parent_path() / read_symlink(path_));
    // Renaming over a device would replace it, not write to it.
    const std::filesystem::file_status status = symlink_status(path_);
    if (exists(status) && !is_regular_file(status)) throw Error(complaint_ + ": it is not a regular file");
    const AtomicFile trial(path_);
  } catch (const std::system_error& error) {
    throw Error(complaint_ + ": " + error.code().message());
  }
}

void OutputFile::write(const std::function<void(std::ostream&)>& print) const try {
  AtomicFile file(path_);
  print(file);
  file.commit();
} catch (const std::system_error& error) {
  throw Error(complaint_ + ": " + error.code().message());
}

void OutputFile::write_safetensors(const NamedTensors& tensors) const {
  write([&](std::ostream& out) { out << encode_safetensors({tensors.begin(), tensors.end()}); });
}

}  // namespace poseidon

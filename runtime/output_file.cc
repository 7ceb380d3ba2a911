#include <poseidon/output_file.h>

#include "core/base/atomic_file.h"
#include "runtime/checkpoint/checkpoint_format.h"

namespace poseidon {

OutputFile::OutputFile(const std::string& path, std::string complaint) : complaint_(std::move(complaint)) {
  try {
    path_ = weakly_canonical(std::filesystem::absolute(path));
    // Renaming over a device would replace it, not write to it.
    if (exists(path_) && !is_regular_file(path_)) throw Error(complaint_ + ": it is not a regular file");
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

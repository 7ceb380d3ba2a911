// Keeps two jobs from using one checkpoint folder.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>

namespace poseidon {

/// Makes an existing folder this process's own, until the last of its locks on that folder is dropped. The kernel holds
/// the lock, so it ends with the process, however that ends, and children do not inherit it.
///
/// It waits up to `patience` for another process to let go, and then throws an Error that names that process. It throws
/// std::system_error if the folder cannot be written.
std::shared_ptr<const void> lock_folder(const std::filesystem::path& folder, std::chrono::seconds patience);

/// As in "process 7 on node1". Empty if nobody has the folder.
std::string lock_holder(const std::filesystem::path& folder);

}  // namespace poseidon

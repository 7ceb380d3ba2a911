// How psd_run and mpirun log in to the other hosts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "launcher/os/text.h"

namespace poseidon::launcher {

struct Login {
  /// With `tasks`, `ssh` is psd_run's own stand-in.
  enum class By : std::uint8_t { ssh, slurm, tasks };

  Words ssh{"ssh"};
  Words user_options;
  std::string username;
  std::string pem_file;  ///< A full path.
  std::optional<int> port;
  By by = By::ssh;

  /// No word has a space in it, since mpirun splits them there. They need POSEIDON_PEM_FILE in the environment.
  [[nodiscard]] Words options() const;
  /// What runs `argv` on the host. On this host, that is `argv` itself.
  [[nodiscard]] Words command(const std::string& host, const Words& argv) const;
  /// The cause and the remedy, from what ssh printed when it failed. Nothing at all stands for silence.
  [[nodiscard]] std::string explain(const std::string& host, const std::string& complaint) const;
};

}  // namespace poseidon::launcher

// psd_worker's flags.
#pragma once

#include <poseidon/poseidon.h>

#include <cstdint>
#include <optional>
#include <string>

#include "worker/network/sgd.h"

namespace worker {

inline constexpr std::int64_t default_epochs = 4;

struct Options {
  std::string model = "cnn";
  std::string data;  ///< Empty: Fashion-MNIST.
  std::int64_t batch = 64;
  double lr = 0.02;
  double momentum = 0.9;
  double weight_decay = 0;
  Schedule schedule = Schedule::constant;
  std::optional<std::int64_t> epochs;
  std::optional<std::int64_t> max_steps;
  std::uint64_t seed = 0;
  std::string checkpoint_dir;
  std::optional<std::int64_t> checkpoint_steps;
  double checkpoint_seconds = 60;
  std::int64_t checkpoint_keep = poseidon::CheckpointFolder::default_keep;
  std::string save;
  std::string report;
};

/// Parsing neither prints nor throws: until the job has formed, every rank would say the same.
struct CommandLine {
  Options options;
  poseidon::Settings settings;
  std::string answer;  ///< The text for --help or --version.
  std::string error;
};

CommandLine parse_command_line(int argc, const char* const* argv);

/// The flags that must be equal on every worker.
poseidon::NamedValues shared_flags(const Options& options);

}  // namespace worker

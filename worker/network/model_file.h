// Reads a model's description.
#pragma once

#include <string>
#include <vector>

#include "worker/network/architecture.h"

namespace worker {

/// Reads "cnn", "mlp" or a TOML file. Throws with the file, the line and the cause.
std::vector<LayerSpec> read_model(const std::string& name_or_path);

}  // namespace worker

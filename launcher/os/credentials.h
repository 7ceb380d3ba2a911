// Which variables hold a secret. No rule can know them all, so psd_run encrypts every variable that it sends.
#pragma once

#include <string_view>

namespace poseidon::launcher {

/// As HF_TOKEN, WANDB_API_KEY and Terraform's TF_VAR_*.
bool is_credentials_name(std::string_view name);

/// By its name, or since it holds a URL with a password or a key. A switch, as in DISABLE_TOKEN=1, is none, and
/// nor is a file's path.
bool is_credential(std::string_view name, std::string_view value);

}  // namespace poseidon::launcher

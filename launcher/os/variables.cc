#include "launcher/os/variables.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "launcher/os/text.h"
#include "launcher/os/token.h"
#include "launcher/preload/bind.h"

namespace poseidon::launcher {
namespace {

constexpr auto secret_words =
    std::to_array<std::string_view>({"key", "keys", "pass", "auth", "pat", "jwt", "dsn", "sig", "signature", "cookie",
                                     "webhook", "headers", "creds", "secrets", "bearer", "authorization"});
/// Also as the end of a word: PGPASSWORD.
constexpr auto secret_endings =
    std::to_array<std::string_view>({"token", "secret", "password", "passwd", "passphrase", "credential", "credentials",
                                     "apikey", "accesskey", "secretkey", "privatekey"});
/// Such a variable only says where the secret is.
constexpr auto place_words = std::to_array<std::string_view>({"path", "file", "dir"});
constexpr auto switch_values =
    std::to_array<std::string_view>({"", "0", "1", "true", "false", "yes", "no", "on", "off"});

/// As HF_TOKEN, WANDB_API_KEY and Terraform's TF_VAR_*.
bool is_credentials_name(std::string_view name) {
  if (name.starts_with("TF_VAR_") || name.starts_with("TF_CLI_ARGS") || name == "TF_ENCRYPTION") return true;
  const Words words = words_of_name(name);
  if (words.empty() || std::ranges::count(place_words, words.back()) > 0) return false;
  return std::ranges::any_of(words, [](const std::string& word) {
    return std::ranges::count(secret_words, word) > 0 ||
           std::ranges::any_of(secret_endings, [&](std::string_view ending) { return word.ends_with(ending); });
  });
}

/// As in https://me:word@host, https://token@host and https://host/?api_key=word.
bool has_secret_url(std::string_view value) {
  for (std::size_t at = 0; (at = value.find("://", at)) != std::string_view::npos;) {
    const std::string_view url = value.substr(at += 3);
    const std::string_view user = url.substr(0, url.find_first_of("@ "));
    const bool has_user = url.substr(user.size()).starts_with('@');
    // A password may have a slash that nobody has encoded.
    if (has_user && (user.find('/') == std::string_view::npos || user.find(':') < user.find('/'))) return true;
    for (const std::string& parameter : split(url.substr(std::min(url.find('?'), url.size())), '&')) {
      if (is_credentials_name(parameter.substr(0, parameter.find('=')))) return true;
    }
  }
  return false;
}

// Each is a list of patterns.
constexpr std::string_view of_machines =
    "PYTHON* VIRTUAL_ENV* CONDA_PREFIX* LD_LIBRARY_PATH CUDA_* CUBLAS_* CUDNN_* NCCL_* GLOO_* OMP_* GOMP_* KMP_* MKL_* "
    "OPENBLAS_* NUMEXPR_* NUMBA_* RAYON_* DNNL_* ONEDNN_* POSEIDON_*";
constexpr std::string_view of_libraries =
    "TORCH_* TORCHINDUCTOR_* TORCHDYNAMO_* PYTORCH_* TRITON_* NVTE_* NVIDIA_TF32_OVERRIDE TF_* TFDS_* TFHUB_* KERAS_* "
    "XLA_* JAX_* HF_* HUGGINGFACE_* TRANSFORMERS_* TOKENIZERS_* DATASETS_* DIFFUSERS_* ACCELERATE_* FSDP_* PEFT_* "
    "TRL_* "
    "SAFETENSORS_* SENTENCE_TRANSFORMERS_* TIMM_* BNB_* DEEPSPEED_* PL_* LIGHTNING_* WANDB_* MLFLOW_* COMET_* "
    "NEPTUNE_* CLEARML_* TENSORBOARD_* HYDRA_* TQDM_* PYTHONHASHSEED CUBLAS_WORKSPACE_CONFIG";
/// They describe one process, so no pattern takes them.
constexpr std::string_view of_one_process =
    "TF_CONFIG WANDB_SERVICE POSEIDON_TOKEN _POSEIDON_* OMPI_* PMIX_* PRTE_* SLURM_* SSH_* HOSTNAME TMPDIR";

bool is_variable_name(std::string_view name, std::string_view punctuation = "_") {
  return !name.empty() && is_alphanumeric(name, punctuation);
}

bool matches_any(const std::string& name, std::string_view patterns) {
  return std::ranges::any_of(
      split(patterns, ' '), [&](const std::string& pattern) { return fnmatch(pattern.c_str(), name.c_str(), 0) == 0; });
}

Environment variables_like(std::string_view patterns, const Environment& environment) {
  Environment chosen = without_settings(environment);
  std::erase_if(chosen, [&](const auto& variable) {
    const std::string& name = variable.first;
    return !is_variable_name(name) || !matches_any(name, patterns) || matches_any(name, of_one_process);
  });
  return chosen;
}

}  // namespace

bool is_credential(std::string_view name, std::string_view value) {
  if (name.starts_with("TF_VAR_")) return true;
  std::error_code ignored;
  const bool is_file = value.starts_with('/') && std::filesystem::exists(value, ignored);
  if (is_file || std::ranges::count(switch_values, lowercase(value)) > 0) return false;
  return is_credentials_name(name) || has_secret_url(value);
}

Environment machine_variables(const Environment& environment) { return variables_like(of_machines, environment); }
Environment library_variables(const Environment& environment) { return variables_like(of_libraries, environment); }

Environment named_variables(const Environment& environment, const Words& named) {
  Environment forwarded;
  for (const std::string& word : named) {
    const std::string name = word.substr(0, word.find('='));
    if (name == token_variable) throw Error(fmt::format("-x {}: the workers' command never gets the token", name));
    if (is_variable_name(name)) {
      if (name == word && !environment.contains(name))
        throw Error(fmt::format("-x {}: there is no such variable", name));
      forwarded[name] = name == word ? environment.at(name) : word.substr(name.size() + 1);
    } else if (name == word && is_variable_name(name, "_*?[]!-") && name.find_first_of("*?[") != std::string::npos) {
      Environment matched = variables_like(name, environment);
      if (!is_credentials_name(name)) take_credentials(matched);
      forwarded.merge(matched);
    } else {
      throw Error(fmt::format("-x {}: expected NAME, NAME=VALUE, or a pattern such as 'MY_*'", excerpt(name)));
    }
  }
  return forwarded;
}

Environment matched_variables(const Environment& environment, const Words& named) {
  Words patterns = named;
  std::erase_if(patterns, [](const std::string& word) { return word.find('=') != std::string::npos; });
  return variables_like(join(patterns, " "), environment);
}

Environment take_credentials(Environment& variables) {
  Environment credentials;
  for (const auto& variable : variables) {
    if (is_credential(variable.first, variable.second)) credentials.insert(variable);
  }
  std::erase_if(variables, [&](const auto& variable) { return credentials.contains(variable.first); });
  return credentials;
}

Environment without_settings(Environment environment) {
  for (const SettingKey& key : setting_keys()) environment.erase(variable_of(key.name));
  return environment;
}

std::string value_of(const Environment& environment, const std::string& name) {
  const auto variable = environment.find(name);
  return variable != environment.end() ? variable->second : "";
}

void preload_bind_library(Environment& environment) {
  if (!environment.contains(networks_variable)) return;
  const auto add = [&](const char* name, const std::string& entry) {
    std::string& list = environment[name];
    if (list.find(entry) == std::string::npos) list += (list.empty() ? "" : ":") + entry;
  };
  const std::filesystem::path library = std::filesystem::canonical(bind_library_path());
  if (library.native().find(' ') == std::string::npos) return add("LD_PRELOAD", library);
  // LD_PRELOAD is split at spaces too.
  add("LD_PRELOAD", library.filename());
  add("LD_LIBRARY_PATH", library.parent_path());
}

}  // namespace poseidon::launcher

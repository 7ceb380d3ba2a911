#include "tests/gpu/doubles/settings.h"

#include <cstdio>
#include <cstdlib>
#include <string>

#include "core/base/log.h"

namespace poseidon::doubles {
namespace {

int number_in(const char* name, int otherwise) {
  const std::string_view text = variable(name);
  return text.empty() ? otherwise : std::atoi(text.data());
}

}  // namespace

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int gpu_count() { return number_in("FAKE_CUDA_GPUS", 8); }
int capability() { return number_in("FAKE_CUDA_CAPABILITY", 9); }
bool is_unified() { return number_in("FAKE_CUDA_UNIFIED", 0) != 0; }

bool fails(std::string_view name) {
  static auto& counted = *new std::string;
  static long calls = 0;
  const std::string_view wanted = variable("FAKE_CUDA_FAIL");
  if (wanted != counted) {
    counted = wanted;
    calls = 0;
  }
  if (!wanted.starts_with(name) || !wanted.substr(name.size()).starts_with(':')) return false;
  return ++calls >= std::atol(wanted.data() + name.size() + 1);
}

void log_call(int rank, std::string_view function, std::size_t size_bytes) {
  const std::string_view path = variable("FAKE_CUDA_LOG");
  if (path.empty()) return;
  std::FILE* file = std::fopen(path.data(), "ae");
  if (file == nullptr) return complain(function, "cannot open FAKE_CUDA_LOG");
  std::fprintf(file, "%d %s %zu\n", rank, std::string(function).c_str(), size_bytes);
  std::fclose(file);
}

void complain(std::string_view call, std::string_view reason) {
  log_line("the double of " + std::string(call) + ": " + std::string(reason));
}

}  // namespace poseidon::doubles

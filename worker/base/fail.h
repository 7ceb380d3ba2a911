// Ends the job: `poseidon::run` prints the text once, however many workers fail alike.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace worker {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace worker

#pragma once

#include <stdexcept>

/// Marks what the shared library exports. Everything else in it is private.
#define POSEIDON_API __attribute__((visibility("default")))

namespace poseidon {

/// Every error that Poseidon raises. The text names the cause and, where there is one, the remedy.
class POSEIDON_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace poseidon

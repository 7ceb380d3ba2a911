// The exceptions that Poseidon throws.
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

/// The whole job has failed, here or on another rank. After any other Error, the session is still usable.
class POSEIDON_API JobFailed : public Error {
 public:
  using Error::Error;
};

}  // namespace poseidon

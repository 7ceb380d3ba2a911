// Holds a thread to IEEE's defaults. Frameworks flush subnormal numbers to zero on some threads, and which thread
// computes a sum depends on timing, so without this, replicas could differ.
#pragma once

#include <cfenv>

namespace poseidon {

class DefaultRounding {
 public:
  DefaultRounding() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultRounding(const DefaultRounding&) = delete;
  DefaultRounding& operator=(const DefaultRounding&) = delete;
  ~DefaultRounding() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_{};
};

}  // namespace poseidon

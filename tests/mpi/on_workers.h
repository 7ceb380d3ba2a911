#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <poseidon/poseidon.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/math/tensor_view.h"
#include "tests/mpi/place.h"

namespace poseidon::test {

/// Opens a session on every rank, and runs the test's body on the workers.
inline void on_workers(const Settings& settings, const std::function<void(Session&)>& body) {
  Session session(settings);
  if (!session.is_server()) body(session);
  session.close();
}

inline void expect_equal_on_all_workers(Session& session, const ConstTensor& values) {
  const auto mine = static_cast<std::int64_t>(std::hash<std::string_view>()(text_of(bytes_of(values))));
  std::vector<std::int64_t> all(session.size());
  session.allgather({&mine, {1}}, {all.data(), {session.size()}});
  EXPECT_THAT(all, testing::Each(mine));
}

// For tensors. testing::Each builds a string stream for every value, which takes longer than the exchange under test.
MATCHER_P2(AllNear, expected, tolerance, "") {
  const auto wrong =
      std::ranges::find_if_not(arg, [&](double value) { return std::abs(value - expected) <= tolerance; });
  if (wrong != arg.end()) *result_listener << "whose element #" << wrong - arg.begin() << " is " << *wrong;
  return wrong == arg.end();
}

inline auto all_equal(double expected) { return AllNear(expected, 0.0); }

/// The text of the Error that the call throws.
inline std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

constexpr const char* no_gpu = "there is no GPU here, or the build has no CUDA";

/// ctest picks the tests that need a GPU by "Gpu" in their names.
///
/// A session's first model measures the hosts, which takes longer than most tests. So a suite's tests share a session
/// for as long as they ask for the same settings.
class InAnyPlace : public testing::Test {
 public:
  static void TearDownTestSuite() { close_session(); }

 protected:
  [[nodiscard]] virtual Where where() const = 0;

  void SetUp() override {
    if (where() != Where::host && count_gpus() == 0) GTEST_SKIP() << no_gpu;
  }

  void run(const Settings& settings, const std::function<void(Session&, const Place&)>& body) const {
    if (settings != open_settings) {
      close_session();
      open_session = std::make_unique<Session>(settings);
      if (open_session->is_server()) close_session();  // It serves until the workers have run all those tests.
    }
    open_settings = settings;
    if (open_session) body(*open_session, Place(*open_session, where()));
  }

 private:
  static void close_session() {
    open_settings.reset();
    if (const std::unique_ptr<Session> session = std::move(open_session)) session->close();
  }

  static inline std::optional<Settings> open_settings;
  static inline std::unique_ptr<Session> open_session;
};

}  // namespace poseidon::test

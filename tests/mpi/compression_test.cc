// Compression through the C++ API.
#include "tests/mpi/on_workers.h"

namespace poseidon::test {
namespace {

class Compressed : public InAnyPlace, public testing::WithParamInterface<Where> {
 protected:
  [[nodiscard]] Where where() const override { return GetParam(); }
};
INSTANTIATE_TEST_SUITE_P(Host, Compressed, testing::Values(Where::host));
INSTANTIATE_TEST_SUITE_P(OwnGpu, Compressed, testing::Values(Where::own_gpu));

TEST_P(Compressed, GradientsAreEqualOnAllWorkersAndAddUpToTheExactOnes) {
  run({{"compression", "8"}}, [](Session& session, const Place& place) {
    const Shape large{place.gpu ? 270'000 : 70'000};
    Model model =
        place.add_model({{"large", {nullptr, DType::float32, large}}, {"small", {nullptr, DType::float32, {99}}}});
    const auto step = [&](const std::vector<double>& period) {
      Placed coded = place.put(Values::repeated(DType::float32, large, period));
      Placed exact = place.filled(DType::float32, {99}, 2 * session.rank());
      model.push(0, {coded.view()}, place.stream());
      model.push(1, {exact.view()}, place.stream());
      model.wait_all(place.stream());
      EXPECT_THAT(exact.doubles(), all_equal(session.size() - 1));
      expect_equal_on_all_workers(session, coded.fetch().view());
      return coded.doubles();
    };
    std::vector<double> missing = step({1, -0.5, 0.25});
    for (std::size_t i = 0; i < missing.size(); ++i) missing[i] -= i % 3 == 0 ? 1 : i % 3 == 1 ? -0.5 : 0.25;
    EXPECT_EQ(std::ranges::max(missing) > 0.1, session.size() > 1);
    model.replan();
    for (int later = 0; later < 2; ++later) std::ranges::transform(missing, step({0}), missing.begin(), std::plus());
    EXPECT_THAT(missing, AllNear(0, 0.02));
    const double float32_bytes = 3 * 4.0 * static_cast<double>(large[0]) * 2 * (session.size() - 1) / session.size();
    EXPECT_NEAR(static_cast<double>(model.bytes_sent(0)), float32_bytes / 7.9, float32_bytes / 400);
  });
}

TEST(CodedUpdates, KeepTheMeanOfTheReplicasAndHoldEachNearIt) {
  on_workers({{"compression", "32"}}, [](Session& session) {
    ASSERT_EQ(session.compresses(), session.size() > 1);
    if (!session.compresses()) return;
    std::vector<float> weights(9001);
    const Tensor view(weights.data(), {std::ssize(weights)});
    {
      const Model model = session.add_model({{"w", view}});
      EXPECT_FALSE(session.review_compression(true));
      EXPECT_TRUE(session.review_compression(true));
    }
    ASSERT_EQ(session.compression(), "updates at 1 bit");
    Store store = session.add_store({{"w", view}});
    // Worker k adds k + 1 times the pattern in each step.
    const auto pattern = [](std::size_t i) { return static_cast<double>(i % 7) - 3; };
    const auto distance_from_mean = [&](int steps) {
      double squares = 0;
      for (std::size_t i = 0; i < weights.size(); ++i)
        squares += std::pow(weights[i] / (session.size() + 1.0) * 2 - steps * pattern(i), 2);
      return std::sqrt(squares / static_cast<double>(weights.size())) / 2;  // In mean updates.
    };
    for (int step = 1; step <= 40; ++step) {
      for (std::size_t i = 0; i < weights.size(); ++i)
        weights[i] += static_cast<float>((session.rank() + 1) * pattern(i));
      store.push(0, view);
      if (step % 20 == 0) {
        store.peek(0, view);
        expect_equal_on_all_workers(session, view);
        EXPECT_LT(distance_from_mean(step), 4);
      }
      store.pull(0, view);
      EXPECT_LT(distance_from_mean(step), 7);
    }
    EXPECT_EQ(store.finish(), 40);
    store.pull(0, view);
    expect_equal_on_all_workers(session, view);
    EXPECT_LT(distance_from_mean(40), 0.05);
    EXPECT_LT(static_cast<double>(store.bytes_sent(0)), 40 * 2 * static_cast<double>(view.size_bytes()) / 28);
  });
}

}  // namespace
}  // namespace poseidon::test

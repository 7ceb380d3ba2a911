// The collectives, the start of a model, and what a caller's mistakes are answered with.
#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include "tests/mpi/on_workers.h"
#include "tests/values.h"

namespace poseidon::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

/// Empty, fewer values than workers, few enough for the roll call, and many fragments.
constexpr std::array<std::int64_t, 5> value_counts{0, 1, 3, 1000, 700'001};

template <class T>
void check_allreduce(Session& session, std::int64_t count, Reduction reduction) {
  const auto value = [](int rank, std::int64_t i) { return static_cast<T>((i + 7 * rank) % 23); };
  std::vector<T> values(count);
  std::vector<T> expected(count);
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = value(session.rank(), i);
    expected[i] = value(0, i);
    for (int rank = 1; rank < session.size(); ++rank) {
      const T next = value(rank, i);
      expected[i] = reduction == Reduction::min   ? std::min(expected[i], next)
                    : reduction == Reduction::max ? std::max(expected[i], next)
                                                  : static_cast<T>(expected[i] + next);
    }
    if (reduction == Reduction::mean) expected[i] = static_cast<T>(expected[i] / static_cast<T>(session.size()));
  }
  session.allreduce({values.data(), {count}}, reduction);
  EXPECT_TRUE(values == expected) << name_of(dtype_of<T>()) << " " << count << " " << static_cast<int>(reduction);
}

TEST(Collectives, AllreduceTakesEveryTypeAndReduction) {
  on_workers({}, [](Session& session) {
    for (const std::int64_t count : value_counts) {
      for (const Reduction reduction : {Reduction::sum, Reduction::min, Reduction::max}) {
        check_allreduce<float>(session, count, reduction);
        check_allreduce<std::int8_t>(session, count, reduction);
        check_allreduce<std::int32_t>(session, count, reduction);
      }
      check_allreduce<double>(session, count, Reduction::mean);
      check_allreduce<std::uint8_t>(session, count, Reduction::sum);
      check_allreduce<std::int16_t>(session, count, Reduction::max);
      Values halves = Values::filled(DType::float16, {count}, session.rank());
      session.allreduce(halves.view(), Reduction::max);
      EXPECT_THAT(halves.doubles(), all_equal(session.size() - 1));
    }
    std::int64_t beyond_float64 = (std::int64_t{1} << 60) + 1;
    session.allreduce({&beyond_float64, {}});
    EXPECT_EQ(beyond_float64, session.size() * ((std::int64_t{1} << 60) + 1));
  });
}

TEST(Collectives, BroadcastComesFromAnyRoot) {
  on_workers({}, [](Session& session) {
    for (const std::int64_t count : value_counts) {
      for (int root = 0; root < session.size(); ++root) {
        std::vector<std::int32_t> values(count);
        std::vector<std::int32_t> expected(count);
        std::iota(values.begin(), values.end(), session.rank());
        std::iota(expected.begin(), expected.end(), root);
        session.broadcast({values.data(), {count}}, root);
        EXPECT_TRUE(values == expected) << count << " from " << root;
      }
    }
  });
}

TEST(Collectives, AllgatherIsInRankOrder) {
  on_workers({}, [](Session& session) {
    for (const std::int64_t count : value_counts) {
      std::vector<std::int64_t> mine(count);
      std::vector<std::int64_t> all(count * session.size());
      std::vector<std::int64_t> expected(all.size());
      std::iota(mine.begin(), mine.end(), count * session.rank());
      std::iota(expected.begin(), expected.end(), 0);
      session.allgather({mine.data(), {count}}, {all.data(), {session.size(), count}});
      EXPECT_TRUE(all == expected) << count;
    }
  });
}

TEST(Collectives, NobodyLeavesABarrierBeforeAllHaveCome) {
  on_workers({}, [](Session& session) {
    const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
    if (session.rank() == session.size() - 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::int64_t last_arrival = now();
    session.barrier();
    const std::int64_t departure = now();
    session.allreduce({&last_arrival, {}}, Reduction::max);
    EXPECT_GE(departure, last_arrival);
  });
}

TEST(Sessions, KnowTheirPlaceOnTheHost) {
  on_workers({}, [](Session& session) {
    EXPECT_EQ(session.local_rank(), session.rank());
    EXPECT_EQ(session.local_size(), session.size());
  });
}

TEST(Collectives, CallsThatDifferShowBothSidesAndLeaveTheSessionUsable) {
  on_workers({}, [](Session& session) {
    std::vector<float> values(4, 1);
    const bool is_odd_one = session.rank() == session.size() - 1;
    if (session.size() > 1) {
      EXPECT_THAT(error_of([&] {
                    session.allreduce({values.data(), {is_odd_one ? 4 : 3}});
                  }),
                  AllOf(HasSubstr("worker 0 on"), HasSubstr("allreduce(float32 [3], sum)"), HasSubstr("[4]")));
      EXPECT_THAT(error_of([&] {
                    is_odd_one ? session.barrier() : session.broadcast({values.data(), {4}});
                  }),
                  AllOf(HasSubstr("barrier()"), HasSubstr("broadcast(float32 [4], root 0)")));
      EXPECT_THAT(error_of([&] {
                    session.broadcast({values.data(), {4}}, is_odd_one ? -1 : 0);
                  }),
                  AllOf(HasSubstr("refused (broadcast from worker -1"), HasSubstr("root 0")));
    }
    std::int32_t number = 1;
    EXPECT_THAT(error_of([&] { session.allreduce({&number, {}}, Reduction::mean); }), HasSubstr("mean of int32"));
    EXPECT_THAT(error_of([&] { session.broadcast({&number, {}}, session.size()); }), HasSubstr("but there are"));
    EXPECT_THAT(error_of([&] { session.allgather({&number, {}}, {values.data(), {4}}); }), HasSubstr("does not fit"));
    EXPECT_THAT(error_of([&] { session.allreduce({values.data(), {-1}}); }), HasSubstr("impossible shape [-1]"));
    session.allreduce({values.data(), {4}});
    EXPECT_THAT(values, all_equal(session.size()));
  });
}

TEST(Collectives, ListsThatDifferNameTheEntryThatOneSideLacks) {
  on_workers({}, [](Session& session) {
    if (session.size() == 1) return;
    const NamedValues usual{{"a", "1"}, {"c", "3"}};
    const NamedValues longer{{"a", "1"}, {"b", "2"}, {"c", "3"}};
    EXPECT_THAT(error_of([&] { session.require_equal("flags", session.is_chief() ? usual : longer); }),
                AllOf(HasSubstr("flags differ: b is missing for worker 0"), HasSubstr("and 2 for worker 1")));
    EXPECT_THAT(error_of([&] { session.require_equal("flags", session.is_chief() ? longer : usual); }),
                AllOf(HasSubstr("flags differ: b is 2 for worker 0"), HasSubstr("and missing for worker 1")));
    EXPECT_EQ(error_of([&] { session.require_equal("flags", longer); }), "no error");
  });
}

TEST(Models, ThatDifferFailOnEveryWorkerWithBothSides) {
  on_workers({}, [](Session& session) {
    const bool is_odd_one = session.rank() == session.size() - 1;
    const auto error_for = [&](const std::vector<Parameter>& parameters) {
      return error_of([&] { static_cast<void>(session.add_model(parameters)); });
    };
    const Parameter usual{"fc.weight", {nullptr, DType::float32, {100, 500}}};
    if (session.size() > 1) {
      EXPECT_THAT(
          error_for({is_odd_one ? Parameter{"fc.weight", {nullptr, DType::float32, {10000, 500}}} : usual}),
          AllOf(HasSubstr("'fc.weight' float32 [100, 500]"), HasSubstr("for worker 0"), HasSubstr("[10000, 500]")));
      EXPECT_THAT(error_for(is_odd_one ? std::vector<Parameter>{} : std::vector{usual}),
                  HasSubstr("missing for worker"));
    }
    EXPECT_THAT(error_for({usual, usual}), HasSubstr("two parameters are named 'fc.weight'"));
    EXPECT_THAT(error_for({{"ids", {nullptr, DType::int32, {4}}}}), HasSubstr("has no gradient"));
    EXPECT_THAT(error_for({{"bias", {nullptr, DType::float32, {4}}, FactorKind::linear}}), HasSubstr("only a matrix"));
    EXPECT_EQ(error_for({usual}), "no error");
  });
}

TEST(Models, RefuseMistakesAndGoOn) {
  on_workers({{"scheme", "sfb"}}, [](Session& session) {
    Values table = Values::filled(DType::float32, {4, 2}, 0);
    Values bias = Values::filled(DType::float32, {2}, 3);
    Model model = session.add_model({{"table", {nullptr, DType::float32, {4, 2}}, FactorKind::embedding, 1},
                                     {"bias", {nullptr, DType::float32, {2}}}});
    const std::int64_t outside = 4;
    const std::int64_t inside = 3;
    const Values row = Values::filled(DType::float32, {1, 2}, 2);
    const auto push_row = [&](const std::int64_t& index, const ConstTensor& dy) {
      model.push(0, {table.view(), false, {{{&index, {1}}, dy}}});
    };
    EXPECT_THAT(error_of([&] { model.wait(0); }), HasSubstr("'table' has not been pushed in step 1"));
    EXPECT_THAT(error_of([&] { model.push(2, {bias.view()}); }), HasSubstr("no parameter 2"));
    EXPECT_THAT(error_of([&] { model.push(0, {bias.view()}); }), HasSubstr("is float32 [2], but the parameter is"));
    EXPECT_THAT(error_of([&] { push_row(outside, row.view()); }), HasSubstr("index 4, but the table has 4 rows"));
    EXPECT_THAT(error_of([&] { push_row(inside, table.view()); }), HasSubstr("need floating-point [1, 2]"));
    EXPECT_THAT(error_of([&] { model.push_input(1, row.view()); }), HasSubstr("declared without"));
    EXPECT_THAT(error_of([&] { model.set_samples(-1); }), HasSubstr("-1 samples"));
    push_row(inside, row.view());
    model.push_input(0, {&inside, {1}});
    EXPECT_THAT(error_of([&] { push_row(inside, row.view()); }), HasSubstr("already been pushed in step 1"));
    EXPECT_THAT(error_of([&] { model.wait(0); }), HasSubstr("'bias' has not been pushed in step 1"));
    EXPECT_THAT(error_of([&] { model.set_samples(2); }), HasSubstr("before the step's first push"));
    model.push(1, {bias.view()});
    EXPECT_THAT(error_of([&] { model.push(1, {bias.view()}); }), HasSubstr("must be waited for in step 1"));
    model.wait_all();
    EXPECT_THAT(table.doubles(), testing::Pointwise(testing::DoubleNear(1e-6), {0, 0, 0, 0, 0, 0, 2, 2}));
    EXPECT_THAT(bias.doubles(), all_equal(3));
  });
}

}  // namespace
}  // namespace poseidon::test

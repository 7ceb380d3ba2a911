// A model's life, in host memory and on GPUs.
#include <array>
#include <deque>

#include "tests/mpi/on_workers.h"

namespace poseidon::test {
namespace {

class AnyModel : public InAnyPlace, public testing::WithParamInterface<Where> {
 protected:
  [[nodiscard]] Where where() const override { return GetParam(); }
};

INSTANTIATE_TEST_SUITE_P(Host, AnyModel, testing::Values(Where::host));
INSTANTIATE_TEST_SUITE_P(OwnGpu, AnyModel, testing::Values(Where::own_gpu));

TEST_P(AnyModel, StartsFromTheChiefsWeights) {
  run({}, [](Session& session, const Place& place) {
    Placed small = place.filled(DType::bfloat16, {3}, 5 + session.rank());
    Placed large = place.filled(DType::float32, {2100, 500}, 9 + session.rank());
    const Model model = place.add_model({{"small", small.view()}, {"large", large.view()}});
    EXPECT_THAT(small.doubles(), all_equal(5));
    EXPECT_THAT(large.doubles(), all_equal(9));
  });
}

TEST_P(AnyModel, KeepsHundredsOfTinyParametersApart) {
  run({}, [](Session& session, const Place& place) {
    std::deque<Placed> values;
    std::vector<Parameter> parameters;
    for (int index = 0; index < 200; ++index) {
      Placed& weights = values.emplace_back(place.filled(DType::float32, {index % 3}, index + session.rank()));
      parameters.push_back({std::to_string(index), weights.view()});
    }
    Model model = place.add_model(parameters);
    std::deque<Placed> gradients;
    for (int index = 0; index < 200; ++index) {
      gradients.push_back(place.filled(DType::float32, {index % 3}, index + 2 * session.rank()));
      model.push(index, {gradients.back().view()}, place.stream());
    }
    model.wait_all(place.stream());
    for (int index = 0; index < 200; ++index) {
      EXPECT_THAT(values[index].doubles(), all_equal(index));
      EXPECT_THAT(gradients[index].doubles(), all_equal(index + session.size() - 1));
    }
    EXPECT_EQ(model.plan().size(), 200);
  });
}

TEST_P(AnyModel, HandsOverEachMeanOnceAsItComes) {
  run({}, [](Session& session, const Place& place) {
    const Shape shape{40'000};
    const Tensor form(nullptr, DType::float32, shape);
    Model model = place.add_model({{"early", form}, {"unused", form}, {"late", form}});
    std::array gradients{place.filled(DType::float32, shape, 2 * session.rank()),
                         place.filled(DType::float32, shape, 0), place.filled(DType::float32, shape, 5)};
    model.push(0, {gradients[0].view()}, place.stream());
    model.push(1, {gradients[1].view(), /*has_dense=*/false}, place.stream());
    std::vector<std::pair<std::size_t, bool>> means;
    const auto wait_for = [&](std::size_t count) {
      while (means.size() < count) std::ranges::copy(model.wait_some(place.stream()), std::back_inserter(means));
    };
    // The others push the last one only when the chief has the first two, so it must not wait for all.
    if (session.is_chief()) {
      model.push(2, {gradients[2].view()}, place.stream());
      wait_for(2);
      EXPECT_THAT(gradients[0].doubles(), all_equal(session.size() - 1));
    }
    session.barrier();
    if (!session.is_chief()) model.push(2, {gradients[2].view()}, place.stream());
    wait_for(3);
    EXPECT_THAT(means, testing::UnorderedElementsAre(std::pair(0, true), std::pair(1, false), std::pair(2, true)));
    EXPECT_THAT(gradients[2].doubles(), all_equal(5));
    EXPECT_THAT(model.wait_some(place.stream()), testing::IsEmpty());
  });
}

TEST_P(AnyModel, SendsOnlyTheTouchedRowsOfAnEmbeddingAndAnEarlyInputOnce) {
  run({{"scheme", "sfb"}}, [](Session& session, const Place& place) {
    Placed table = place.put({DType::float32, {100'000, 16}});
    Model model = place.add_model({{"table", {nullptr, DType::float32, {100'000, 16}}, FactorKind::embedding, 100}});
    const std::int64_t rows = session.rank() == 1 ? 0 : 100;
    std::mt19937_64 generator(session.rank());
    Placed indices = place.put(Values::indices(DType::int64, rows, 100'000, generator));
    Placed dy = place.put(Values::random(DType::float32, {rows, 16}, generator));
    model.push_input(0, indices.view(), place.stream());
    model.push(0, {table.view(), false, {{indices.view(), dy.view()}}}, place.stream());
    model.wait(0, place.stream());
    EXPECT_EQ(model.bytes_sent(0), rows * (8 + 16 * 4) * (session.size() - 1));
  });
}

TEST_P(AnyModel, SendsOnlyItsOwnSparseRowsAndRefusesTheirMisuse) {
  run({}, [](Session& session, const Place& place) {
    using testing::HasSubstr;
    Placed bias = place.filled(DType::float32, {4}, 1);
    Model model = place.add_model(
        {{"table", {nullptr, DType::float32, {10, 4}}, FactorKind::sparse}, {"bias", {nullptr, DType::float32, {4}}}});
    const std::int64_t rows = session.is_chief() ? 100 : 1;
    Placed x = place.filled(DType::int64, {rows}, 0);
    Placed dy = place.filled(DType::float32, {rows, 4}, 1);
    const auto count_error = [&](std::size_t index) {
      return error_of([&] { static_cast<void>(model.row_count(index)); });
    };
    EXPECT_THAT(error_of([&] { model.push(0, {}); }), HasSubstr("'table' is sparse, so it must be pushed as rows"));
    model.push(0, {{}, false, {{x.view(), dy.view()}}}, place.stream());
    model.push(1, {bias.view()}, place.stream());
    EXPECT_THAT(count_error(0), HasSubstr("'table' must be waited for before its rows are read"));
    model.wait_all(place.stream());
    EXPECT_THAT(count_error(1), HasSubstr("'bias' is not sparse"));
    EXPECT_EQ(model.row_count(0), 99 + session.size());
    EXPECT_EQ(model.bytes_sent(0), rows * (8 + 4 * 4) * (session.size() - 1));
    Placed indices = place.filled(DType::int64, {model.row_count(0)}, 0);
    EXPECT_THAT(error_of([&] { model.read_rows(0, indices.view(), bias.view()); }),
                HasSubstr("the values of 'table' is float32 [4], but must be float32 ["));
  });
}

TEST_P(AnyModel, MayEndWithWorkUnderWay) {
  run({{"scheme", "sfb"}}, [](Session& session, const Place& place) {
    const Parameter parameter{"w", {nullptr, DType::float32, {300, 300}}, FactorKind::linear, 1};
    Placed buffer = place.filled(DType::float32, {300, 300}, 2 * session.rank());
    Placed x = place.filled(DType::float32, {200, 300}, 1);
    place.add_model({parameter}).push(0, {buffer.view()}, place.stream());
    // A forward pass that no backward follows, on the chief alone.
    Model model = place.add_model({parameter});
    if (session.is_chief()) model.push_input(0, x.view(), place.stream());
    session.barrier();
    EXPECT_THAT(buffer.doubles(), all_equal(session.size() - 1));
  });
}

TEST_P(AnyModel, GivesReplicasTheChiefsWeightsOnlyWhenAsked) {
  run({}, [](Session& session, const Place& place) {
    const Shape shape{40'000};
    std::vector<double> changed(shape[0], 1);
    changed[37'777] = std::nextafter(1.0F, 2.0F);
    Placed weights = place.filled(DType::float32, shape, 1);
    Placed gradient = place.filled(DType::float32, shape, 0);
    Model model = place.add_model({{"w", weights.view()}});
    const bool differs = session.rank() % 2 == 1;
    for (int round = 0; round < 2; ++round) {
      if (differs) weights.assign({DType::float32, shape, changed});
      for (int step = 0; step < 3; ++step) {
        model.push(0, {gradient.view()}, place.stream());
        EXPECT_THAT(error_of([&] { model.mend_replicas(); }), testing::HasSubstr("'w' must be waited for"));
        model.wait(0, place.stream());
        EXPECT_EQ(weights.doubles() == changed, differs) << step;
      }
      model.mend_replicas(place.stream());
      EXPECT_THAT(weights.doubles(), all_equal(1));
    }
  });
}

TEST_P(AnyModel, AutoGoesDenseInEachStepWhoseFactorsAreTheLarger) {
  run({}, [](Session& session, const Place& place) {
    constexpr std::int64_t side = 200;
    constexpr std::int64_t many = 3 * side;
    const Tensor weights(nullptr, DType::float32, {side, side});
    Model model =
        place.add_model({{"linear", weights, FactorKind::linear, 1}, {"table", weights, FactorKind::embedding, 1}});
    std::vector buffers{place.filled(DType::float32, weights.shape, 0), place.filled(DType::float32, weights.shape, 0)};
    const int workers = session.size();
    // Worker 0's rows and the others'. With -1, worker 0 has one row and a dense part.
    for (const auto& [chiefs, others] :
         {std::pair{1L, 1L}, {many, many}, {2L, 1L}, {many, 1L}, {0L, many}, {-1L, 2L}, {1L, 3L}}) {
      const std::array before{model.bytes_sent(0), model.bytes_sent(1)};
      const std::int64_t rows = session.is_chief() ? std::abs(chiefs) : others;
      Placed dy = place.filled(DType::float32, {rows, side}, workers);
      std::array inputs{place.filled(DType::float32, {rows, side}, 1), place.filled(DType::int64, {rows}, 0)};
      for (std::size_t index = 0; index < 2; ++index) {
        const bool has_dense = session.is_chief() && chiefs < 0;
        buffers[index].fill(has_dense ? 0 : NAN);
        if (chiefs >= 0) model.push_input(index, inputs[index].view(), place.stream());
        model.push(index, {buffers[index].view(), has_dense, {{inputs[index].view(), dy.view()}}}, place.stream());
      }
      model.wait_all(place.stream());
      const auto all_rows = static_cast<double>(std::abs(chiefs) + (workers - 1) * others);
      EXPECT_THAT(buffers[0].doubles(), AllNear(all_rows, 1e-6 * all_rows)) << chiefs;
      EXPECT_NEAR(buffers[1].doubles().front(), all_rows, 1e-6 * all_rows) << chiefs;
      EXPECT_EQ(buffers[1].doubles().back(), 0) << chiefs;
      const std::uint64_t dense_bytes = 2 * weights.size_bytes() * (workers - 1) / workers;
      if (model.plan()[0].scheme != "ps") {
        EXPECT_LE(model.bytes_sent(0) - before[0], dense_bytes + 64) << chiefs;
      }
      const std::uint64_t table_bytes = model.bytes_sent(1) - before[1];
      if (chiefs >= 0 && std::max(chiefs, others) < many) {
        EXPECT_EQ(table_bytes, rows * (8 + side * 4) * (workers - 1)) << chiefs;
      } else {
        EXPECT_LE(table_bytes, dense_bytes + 64) << chiefs;
      }
    }
  });
}

}  // namespace
}  // namespace poseidon::test

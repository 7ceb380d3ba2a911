// What every scheme owes its users: the reference's mean, with the same bits on every worker.
#include <algorithm>
#include <chrono>
#include <deque>
#include <numeric>
#include <optional>
#include <thread>

#include "tests/mpi/on_workers.h"
#include "tests/values.h"

namespace poseidon::test {
namespace {

class EveryScheme : public InAnyPlace, public testing::WithParamInterface<std::tuple<Where, std::string>> {
 protected:
  [[nodiscard]] Where where() const override { return std::get<Where>(GetParam()); }
  static std::string scheme() { return std::get<std::string>(GetParam()); }
  /// The blocks are so small that modest tensors fill the servers' pipeline.
  static Settings settings() { return {{"scheme", scheme()}, {"block_size", "6000"}}; }
};

auto only(Where where, const std::string& scheme) { return testing::Values(std::tuple(where, scheme)); }
std::string scheme_name(const testing::TestParamInfo<EveryScheme::ParamType>& test) {
  return std::get<std::string>(test.param);
}

// Each is a suite of its own, so that the tests of one scheme follow each other and share their session.
INSTANTIATE_TEST_SUITE_P(HostPs, EveryScheme, only(Where::host, "ps"), scheme_name);
INSTANTIATE_TEST_SUITE_P(HostAllreduce, EveryScheme, only(Where::host, "allreduce"), scheme_name);
INSTANTIATE_TEST_SUITE_P(HostSfb, EveryScheme, only(Where::host, "sfb"), scheme_name);
INSTANTIATE_TEST_SUITE_P(HostAuto, EveryScheme, only(Where::host, "auto"), scheme_name);
INSTANTIATE_TEST_SUITE_P(OwnGpuPs, EveryScheme, only(Where::own_gpu, "ps"), scheme_name);
INSTANTIATE_TEST_SUITE_P(OwnGpuAllreduce, EveryScheme, only(Where::own_gpu, "allreduce"), scheme_name);
INSTANTIATE_TEST_SUITE_P(OwnGpuSfb, EveryScheme, only(Where::own_gpu, "sfb"), scheme_name);
INSTANTIATE_TEST_SUITE_P(OwnGpuAuto, EveryScheme, only(Where::own_gpu, "auto"), scheme_name);
// The servers' path is the same on any GPU.
INSTANTIATE_TEST_SUITE_P(SharedGpuAllreduce, EveryScheme, only(Where::shared_gpu, "allreduce"), scheme_name);
INSTANTIATE_TEST_SUITE_P(SharedGpuSfb, EveryScheme, only(Where::shared_gpu, "sfb"), scheme_name);

std::mt19937_64 generator_for(std::initializer_list<std::size_t> keys) {
  std::seed_seq seeds(keys);
  return std::mt19937_64(seeds);
}

template <class T>
T pick(std::mt19937_64& generator, std::initializer_list<T> options) {
  return options.begin()[generator() % options.size()];
}

DType pick_type(std::mt19937_64& generator) {
  return pick(generator, {DType::float32, DType::float32, DType::float64, DType::float16, DType::bfloat16});
}

/// What one worker has for one parameter in one step. Any rank can draw it again, to compute the reference.
struct Contribution {
  Contribution(const Parameter& parameter, std::mt19937_64 generator) {
    const Shape& shape = parameter.weights.shape;
    const bool is_linear = parameter.factors == FactorKind::linear;
    if (generator() % 4 < (parameter.factors == FactorKind::none ? 3U : 1U)) {
      dense = Values::random(parameter.weights.dtype, shape, generator);
    }
    const int count = parameter.factors == FactorKind::none ? 0 : pick(generator, {0, 1, 1, 1, 2, 3});
    for (int pair = 0; pair < count; ++pair) {
      const auto rows = pick<std::int64_t>(generator, {0, 1, 2, 7});
      const DType dtype = generator() % 4 == 0 ? pick_type(generator) : parameter.weights.dtype;
      inputs.push_back(is_linear
                           ? Values::random(dtype, {rows, shape[1]}, generator)
                           : Values::indices(pick(generator, {DType::int32, DType::int64}), rows, shape[0], generator));
      outputs.push_back(Values::random(dtype, {rows, shape[is_linear ? 0 : 1]}, generator));
    }
  }

  [[nodiscard]] bool exists() const { return dense || !inputs.empty(); }

  std::optional<Values> dense;
  std::vector<Values> inputs;
  std::vector<Values> outputs;
};

class RandomJob {
 public:
  RandomJob(Session& session, const Place& place, std::size_t seed) : session_(session), place_(place), seed_(seed) {
    std::mt19937_64 generator = generator_for({seed});
    for (std::size_t count = 1 + generator() % 6; parameters_.size() < count;) {
      const Shape shape{pick<std::int64_t>(generator, {1, 2, 5, 67, 331}),
                        pick<std::int64_t>(generator, {0, 1, 3, 64, 257})};
      const FactorKind kind = pick(generator, {FactorKind::none, FactorKind::linear, FactorKind::embedding});
      parameters_.push_back({std::to_string(parameters_.size()), {nullptr, pick_type(generator), shape}, kind, 2});
      buffers_.push_back(place.filled(parameters_.back().weights.dtype, shape, 0));
    }
    model_ = place.add_model(parameters_);
  }

  void run_step(std::size_t step) {
    std::mt19937_64 own = generator_for({seed_, step, static_cast<std::size_t>(session_.rank())});
    std::vector<std::size_t> order(parameters_.size());
    std::iota(order.begin(), order.end(), 0);
    model_->set_samples(samples(step, session_.rank()));
    std::ranges::shuffle(order, own);
    for (const std::size_t index : order) push(step, index, own);
    std::ranges::shuffle(order, own);
    for (const std::size_t index : order) check(step, index, model_->wait(index, place_.stream()));
    for (Placed& buffer : buffers_) expect_equal_on_all_workers(session_, buffer.fetch().view());
  }

 private:
  [[nodiscard]] std::int64_t samples(std::size_t step, int worker) const {
    std::mt19937_64 generator = generator_for({seed_, step, static_cast<std::size_t>(worker), 1000});
    return step == 0 ? 8 : pick<std::int64_t>(generator, {0, 1, 3, 64});
  }

  [[nodiscard]] Contribution contribution(std::size_t step, std::size_t index, int worker) const {
    return {parameters_[index], generator_for({seed_, step, static_cast<std::size_t>(worker), index})};
  }

  void push(std::size_t step, std::size_t index, std::mt19937_64& own) {
    const Tensor& weights = parameters_[index].weights;
    Contribution mine = contribution(step, index, session_.rank());
    // What is sent ahead may be any of the step's inputs, or one that is never used.
    const Contribution hinted = own() % 4 == 0 ? contribution(step + 100, index, session_.rank()) : mine;
    if (!hinted.inputs.empty() && own() % 3 != 0) {
      Placed input = place_.put(hinted.inputs[own() % hinted.inputs.size()]);
      // Its shape may be right and its values not.
      if (is_floating(input.view().dtype) && own() % 4 == 0) input.fill(0.5);
      model_->push_input(index, input.view(), place_.stream());
      input.spoil();
    }
    if (own() % 8 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));

    buffers_[index].assign(mine.dense ? *mine.dense : Values::filled(weights.dtype, weights.shape, NAN));
    Gradient gradient{buffers_[index].view(), mine.dense.has_value()};
    std::deque<Placed> factors;
    for (std::size_t pair = 0; pair < mine.inputs.size(); ++pair) {
      gradient.factors.push_back({factors.emplace_back(place_.put(mine.inputs[pair])).view(),
                                  factors.emplace_back(place_.put(mine.outputs[pair])).view()});
    }
    model_->push(index, gradient, place_.stream());
    for (Placed& factor : factors) factor.spoil();
  }

  void check(std::size_t step, std::size_t index, bool has_gradient) {
    const Parameter& parameter = parameters_[index];
    SCOPED_TRACE(testing::Message() << "seed " << seed_ << ", step " << step << ", parameter " << parameter.name << " "
                                    << describe(parameter.weights) << " by " << model_->plan()[index].scheme);
    std::int64_t total = 0;
    for (int worker = 0; worker < session_.size(); ++worker) total += samples(step, worker);
    Reference reference(parameter.weights.count());
    bool expected = false;
    for (int worker = 0; worker < session_.size(); ++worker) {
      const Contribution theirs = contribution(step, index, worker);
      if (samples(step, worker) == 0 || !theirs.exists()) continue;
      expected = true;
      const double share = static_cast<double>(samples(step, worker)) / static_cast<double>(total);
      if (theirs.dense) reference.add_dense(*theirs.dense, share);
      for (std::size_t pair = 0; pair < theirs.inputs.size(); ++pair) {
        reference.add_factors(parameter.factors, parameter.weights.shape, theirs.inputs[pair], theirs.outputs[pair],
                              share);
      }
    }
    EXPECT_EQ(has_gradient, expected);
    if (expected) {
      EXPECT_LE(reference.error_of(buffers_[index].fetch()), 1);
    } else {
      buffers_[index].fill(0);
    }
  }

  Session& session_;
  const Place& place_;
  std::size_t seed_;
  std::vector<Parameter> parameters_;
  std::vector<Placed> buffers_;
  std::optional<Model> model_;
};

TEST_P(EveryScheme, TensorsLargerThanEveryWindowGiveTheReference) {
  run({{"scheme", scheme()}, {"block_size", "700001"}, {"num_push_threads", "1"}},
      [](Session& session, const Place& place) {
        const Shape shape{1201, 4099};
        const int rank = session.rank();
        const int size = session.size();
        for (const DType dtype : {DType::float32, DType::bfloat16}) {
          // Small whole numbers, so that the sum is exact, in a pattern that does not repeat with any block size.
          const auto counting_from = [&](int first) {
            std::vector<double> period(101);
            std::iota(period.begin(), period.end(), first);
            return Values::repeated(dtype, shape, period);
          };
          Placed buffer = place.put(counting_from(2 * rank));
          Model model = place.add_model({{"large", {nullptr, dtype, shape}, FactorKind::linear, 4}});
          model.push(0, {buffer.view()}, place.stream());
          EXPECT_TRUE(model.wait(0, place.stream()));
          const Values mean = counting_from(size - 1);
          EXPECT_TRUE(text_of(bytes_of(buffer.fetch().view())) == text_of(bytes_of(mean.view()))) << name_of(dtype);
        }
      });
}

TEST_P(EveryScheme, RandomModelsGiveTheReference) {
  run(settings(), [](Session& session, const Place& place) {
    for (std::size_t seed = 0; seed < 16; ++seed) {
      RandomJob job(session, place, seed);
      for (std::size_t step = 0; step < 3; ++step) job.run_step(step);
    }
  });
}

TEST_P(EveryScheme, FactorsOfManySlicesAndUnequalRowsGiveTheReference) {
  run(settings(), [](Session& session, const Place& place) {
    constexpr std::int64_t table_rows = 251;
    const auto rows_of = [](int rank) { return rank == 0 ? 90'001 : 5 * (rank - 1); };
    const auto draw = [&](int rank) {
      std::mt19937_64 generator(rank);
      return Values::indices(DType::int32, rows_of(rank), table_rows, generator);
    };
    std::vector<double> counts(table_rows * 32);
    for (int rank = 0; rank < session.size(); ++rank) {
      for (const double index : draw(rank).doubles()) {
        for (double& count : std::span(counts).subspan(32 * static_cast<std::size_t>(index), 32)) ++count;
      }
    }
    Placed indices = place.put(draw(session.rank()));
    Placed dy = place.filled(DType::float32, {rows_of(session.rank()), 32}, session.size());
    Placed buffer = place.filled(DType::float32, {table_rows, 32}, NAN);
    Model model = place.add_model({{"table", {nullptr, DType::float32, {table_rows, 32}}, FactorKind::embedding, 1}});
    model.push(0, {buffer.view(), false, {{indices.view(), dy.view()}}}, place.stream());
    model.wait(0, place.stream());
    EXPECT_TRUE(buffer.doubles() == counts);
  });
}

/// One step's rows. Any rank can draw every worker's, and so knows what all should have afterwards.
struct SparseStep {
  SparseStep(const Session& session, const Place& place, const Shape& shape, std::mt19937_64& generator)
      : samples(session.size()) {
    for (std::int64_t& count : samples) count = pick(generator, {0, 1, 1, 3});
    const auto total = static_cast<double>(std::reduce(samples.begin(), samples.end()));
    for (int worker = 0; worker < session.size(); ++worker) {
      for (int pairs = pick(generator, {0, 1, 1, 2}); pairs > 0; --pairs) {
        const auto rows = pick<std::int64_t>(generator, {0, 1, 7});
        const Values x = Values::indices(pick(generator, {DType::int32, DType::int64}), rows, shape[0], generator);
        const Values dy = Values::random(pick_type(generator), {rows, shape[1]}, generator);
        if (worker == session.rank()) {
          gradient.factors.push_back({mine.emplace_back(place.put(x)).view(), mine.emplace_back(place.put(dy)).view()});
        }
        if (samples[worker] == 0) continue;
        anyone_has = true;
        for (const double index : x.doubles()) all_indices.push_back(index);
        for (const double value : dy.doubles())
          all_values.push_back(value * static_cast<double>(samples[worker]) / total);
      }
    }
  }

  std::vector<std::int64_t> samples;
  std::deque<Placed> mine;
  Gradient gradient{{}, /*has_dense=*/false};
  bool anyone_has = false;
  std::vector<double> all_indices;
  std::vector<double> all_values;
};

TEST_P(EveryScheme, SparseGradientsStayRowsInTheWorkersOrder) {
  run(settings(), [](Session& session, const Place& place) {
    for (std::size_t seed = 0; seed < 24; ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      std::mt19937_64 generator = generator_for({seed});
      const DType dtype = pick_type(generator);
      const auto width = pick<std::int64_t>(generator, {0, 1, 3, 64});
      // A dense table of the larger height would fit in no memory.
      const Shape shape{pick<std::int64_t>(generator, {2, 2'000'000'000}), width};
      const Parameter table{"table", {nullptr, dtype, shape}, FactorKind::sparse, pick(generator, {0, 1'000'000})};
      Model model = place.add_model({table});
      EXPECT_EQ(model.plan()[0].scheme, "sfb");
      EXPECT_EQ(model.plan()[0].why, "its gradient is sparse");

      for (std::size_t step = 0; step < 2; ++step) {
        SparseStep drawn(session, place, shape, generator);
        model.set_samples(drawn.samples[session.rank()]);
        model.push(0, drawn.gradient, place.stream());
        for (Placed& factor : drawn.mine) factor.spoil();
        EXPECT_EQ(model.wait(0, place.stream()), drawn.anyone_has);

        const std::int64_t rows = model.row_count(0);
        Placed indices = place.put({DType::int64, {rows}});
        Placed values = place.filled(dtype, {rows, width}, NAN);
        model.read_rows(0, indices.view(), values.view(), place.stream());
        EXPECT_EQ(indices.doubles(), drawn.all_indices);
        const double tolerance = is_half(dtype) ? 2e-2 : dtype == DType::float32 ? 1e-6 : 1e-14;
        EXPECT_THAT(values.doubles(), testing::Pointwise(testing::DoubleNear(tolerance), drawn.all_values));
        expect_equal_on_all_workers(session, values.fetch().view());
      }
    }
  });
}

TEST_P(EveryScheme, TensorsOfOneShapePushedInOppositeOrdersDoNotMix) {
  run(settings(), [](Session& session, const Place& place) {
    for (const std::int64_t count : {10, 100'000}) {
      std::vector buffers{place.filled(DType::float32, {count}, 1), place.filled(DType::float32, {count}, 100)};
      const Tensor weights(nullptr, DType::float32, {count});
      Model model = place.add_model({{"one", weights}, {"hundred", weights}});
      const std::size_t first = session.rank() % 2;
      model.push(first, {buffers[first].view()}, place.stream());
      model.push(1 - first, {buffers[1 - first].view()}, place.stream());
      model.wait_all(place.stream());
      EXPECT_THAT(buffers[0].doubles(), all_equal(1));
      EXPECT_THAT(buffers[1].doubles(), all_equal(100));
    }
  });
}

TEST_P(EveryScheme, SampleCountsWeightTheMean) {
  run(settings(), [](Session& session, const Place& place) {
    Placed buffer = place.filled(DType::float32, {200, 200}, 0);
    Model model = place.add_model({{"w", {nullptr, DType::float32, {200, 200}}, FactorKind::linear, 1}});
    const auto step = [&](std::int64_t samples, double value) {
      Placed x = place.filled(DType::float32, {1, 200}, 1);
      Placed dy = place.filled(DType::float32, {1, 200}, value);
      model.set_samples(samples);
      model.push(0, {buffer.view(), false, {{x.view(), dy.view()}}}, place.stream());
      return model.wait(0, place.stream());
    };
    const int rank = session.rank();
    EXPECT_TRUE(rank == 0 ? step(3, 1) : rank == 1 ? step(1, 5) : step(0, NAN));
    EXPECT_THAT(buffer.doubles(), all_equal(session.size() == 1 ? 1 : 2));

    buffer.fill(NAN);
    model.set_samples(0);
    model.push(0, {buffer.view()}, place.stream());
    EXPECT_FALSE(model.wait(0, place.stream()));
    EXPECT_THAT(buffer.doubles(), all_equal(0));
  });
}

TEST_P(EveryScheme, HalfPrecisionIsSummedInFloat32) {
  run(settings(), [](Session& session, const Place& place) {
    for (const std::int64_t count : {3, 100'001}) {
      Placed large = place.filled(DType::float16, {count}, 30000);
      // In bfloat16, 256 + 1 is 256: a sum that is rounded on the way loses every 1 that comes after the 256.
      Placed uneven = place.filled(DType::bfloat16, {count}, session.rank() == 0 ? 256 : 1);
      Model model = place.add_model(
          {{"large", {nullptr, DType::float16, {count}}}, {"uneven", {nullptr, DType::bfloat16, {count}}}});
      model.push(0, {large.view()}, place.stream());
      model.push(1, {uneven.view()}, place.stream());
      model.wait_all(place.stream());
      EXPECT_THAT(large.doubles(), all_equal(30000));
      const double mean = (255.0 + session.size()) / session.size();
      EXPECT_THAT(uneven.doubles(), all_equal(Values::filled(DType::bfloat16, {1}, mean).doubles()[0]));
    }
  });
}

TEST_P(EveryScheme, OneSessionServesSeveralModelsInAnyOrder) {
  run(settings(), [](Session& session, const Place& place) {
    const Tensor weights(nullptr, DType::float32, {50'000});
    std::vector buffers{place.filled(DType::float32, weights.shape, 0), place.filled(DType::float32, weights.shape, 0)};
    std::vector<Model> models;
    models.push_back(place.add_model({{"w", weights}}));
    models.push_back(place.add_model({{"w", weights}}));
    for (int step = 0; step < 4; ++step) {
      const std::size_t first = (session.rank() + step) % 2;
      for (const std::size_t index : {first, 1 - first}) {
        buffers[index].fill(index == 0 ? 2 * session.rank() : step);
        models[index].push(0, {buffers[index].view()}, place.stream());
      }
      session.barrier();
      for (const std::size_t index : {first, 1 - first}) models[index].wait(0, place.stream());
      EXPECT_THAT(buffers[0].doubles(), all_equal(session.size() - 1));
      EXPECT_THAT(buffers[1].doubles(), all_equal(step));
    }
  });
}

TEST_P(EveryScheme, ThreadsMayPushAndWaitSideBySide) {
  run(settings(), [](Session& /*session*/, const Place& place) {
    std::vector<Parameter> parameters;
    std::vector<Placed> buffers;
    for (const std::int64_t side : {3, 200, 4, 300}) {
      parameters.push_back({std::to_string(side), {nullptr, DType::float32, {side, side}}, FactorKind::linear, 1});
      buffers.push_back(place.filled(DType::float32, {side, side}, 0));
    }
    Model model = place.add_model(parameters);
    const auto each_on_a_thread = [&](const std::function<void(std::size_t)>& call) {
      std::vector<std::jthread> threads;
      for (std::size_t index = 0; index < parameters.size(); ++index) threads.emplace_back(call, index);
    };
    for (int step = 0; step < 10; ++step) {
      each_on_a_thread([&](std::size_t index) {
        const Shape row{1, parameters[index].weights.shape[0]};
        Placed x = place.filled(DType::float32, row, step);
        Placed dy = place.filled(DType::float32, row, 2);
        model.push_input(index, x.view(), place.stream());
        model.push(index, {buffers[index].view(), false, {{x.view(), dy.view()}}}, place.stream());
      });
      each_on_a_thread([&](std::size_t index) {
        model.wait(index, place.stream());
        EXPECT_THAT(buffers[index].doubles(), AllNear(2 * step, 1e-5));
      });
    }
  });
}

}  // namespace
}  // namespace poseidon::test

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <limits>
#include <random>

#include "core/math/half.h"
#include "core/math/tensor_view.h"
#include "runtime/checkpoint/checkpoint_difference.h"
#include "runtime/checkpoint/checkpoint_format.h"
#include "runtime/checkpoint/divergence.h"

namespace poseidon {
namespace {

constexpr std::array<std::uint8_t, 3> saved_mask{1, 0, 1};
constexpr std::array<double, 2> saved_moment{0.5, -2};

ByteString small_checkpoint() {
  const Checkpoint checkpoint{7,
                              {{"mask \"é\"", {saved_mask.data(), {3}}}, {"empty", {nullptr, DType::float32, {0, 4}}}},
                              {{"moment", {saved_moment.data(), {2, 1}}}},
                              {{"note", "a\nb"}}};
  return encode_checkpoint({checkpoint, {{"seed", "1"}}, "{}"}).joined();
}

TEST(CheckpointFormat, KeepsAllThatItWasGiven) {
  const ByteString bytes = small_checkpoint();
  ASSERT_NO_THROW(check_intact(bytes));
  const auto [checkpoint, facts, plans, is_asynchronous, origin] = decode_checkpoint(bytes);
  EXPECT_EQ(checkpoint.step, 7);
  EXPECT_EQ(checkpoint.notes.at("note"), "a\nb");
  EXPECT_EQ(facts.at("seed"), "1");
  EXPECT_EQ(describe(checkpoint.model.at("empty")), "float32 [0, 4]");
  EXPECT_EQ(text_of(bytes_of(checkpoint.model.at("mask \"é\""))), text_of(bytes_of_value(saved_mask)));
  EXPECT_EQ(static_cast<const double*>(checkpoint.state.at("moment").data)[1], -2);
}

TEST(CheckpointFormat, EveryFlippedBitAndEveryOtherLengthIsDamage) {
  ByteString bytes = small_checkpoint();
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    EXPECT_THROW(check_intact(std::span(bytes).first(at)), DamagedCheckpoint) << at;
    for (int bit = 0; bit < 8; ++bit) {
      bytes[at] ^= std::byte{1} << bit;
      EXPECT_THROW(check_intact(bytes), DamagedCheckpoint) << at << ' ' << bit;
      bytes[at] ^= std::byte{1} << bit;
    }
  }
  bytes.emplace_back();
  EXPECT_THROW(check_intact(bytes), DamagedCheckpoint);
}

TEST(CheckpointFormat, RefusesWhatItCouldNotReadBack) {
  const ConstTensor tensor(saved_mask.data(), {3});
  EXPECT_THROW(encode_checkpoint({{0, {{"state/x", tensor}}}}), Error);
  EXPECT_THROW(encode_checkpoint({{0, {{"\xff", tensor}}}}), Error);
}

std::map<std::string, std::string> contents(const NamedTensors& tensors) {
  std::map<std::string, std::string> all;
  for (const auto& [name, tensor] : tensors) all[name] = describe(tensor) + std::string(text_of(bytes_of(tensor)));
  return all;
}

TEST(CheckpointFormat, GivesEachWorkerWhatItSavedAndStoresWhatTheyShareOnce) {
  constexpr std::array<float, 4> values{1, 2, 3, 4};
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto any_tensor = [&] {
      return ConstTensor(values.data() + random() % 2, random() % 4 == 0 ? Shape{1, 2} : Shape{2});
    };
    std::vector<Checkpoint> workers(1 + random() % 12);
    for (Checkpoint& worker : workers) {
      worker.model = {{"w", any_tensor()}, {"same", {values.data(), {4}}}};
      worker.notes = {{"place", std::to_string(random() % 2)}};
      for (const char* name : {"a", "state/a", "worker/1/w"}) {
        if (random() % 3 != 0) worker.state[name] = any_tensor();
      }
    }
    Checkpoint together = workers.front();
    for (const Checkpoint& worker : workers) {
      together.differences.push_back(difference_of(worker, summary_of(worker), summary_of(workers.front())));
      EXPECT_FALSE(together.differences.back().model.contains("same"));
    }
    const ByteString bytes = encode_checkpoint({together}).joined();
    for (std::size_t worker = 0; worker < workers.size(); ++worker) {
      Checkpoint read = decode_checkpoint(bytes).checkpoint;
      apply_difference(read.differences.at(worker), read);
      EXPECT_EQ(contents(read.model), contents(workers[worker].model)) << seed;
      EXPECT_EQ(contents(read.state), contents(workers[worker].state)) << seed;
      EXPECT_EQ(read.notes, workers[worker].notes) << seed;
    }
  }
}

template <class Number>
void expect_divergence_is_found(DType dtype) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  std::array values{Number(-0.0F), Number(-65000.0F)};
  const NamedTensors model{{"w", {values.data(), dtype, {2}}}};
  const DivergenceCheck of_weight(model, {});
  const DivergenceCheck of_buffer(model, {"w"});
  EXPECT_EQ(of_weight.find(model), std::nullopt);
  for (const float value : {infinity, -infinity, std::numeric_limits<float>::quiet_NaN()}) {
    values.back() = Number(value);
    EXPECT_EQ(of_weight.find(model), "w") << value;
    EXPECT_EQ(of_buffer.find(model).has_value(), value != -infinity) << value;
    EXPECT_EQ(DivergenceCheck(model, {}).find(model), std::nullopt) << value;
  }
}

TEST(DivergenceCheck, FindsWhatIsNewlyNotFiniteInEveryTypeButSparesMasks) {
  expect_divergence_is_found<double>(DType::float64);
  expect_divergence_is_found<float>(DType::float32);
  expect_divergence_is_found<Float16>(DType::float16);
  expect_divergence_is_found<BFloat16>(DType::bfloat16);
}

}  // namespace
}  // namespace poseidon

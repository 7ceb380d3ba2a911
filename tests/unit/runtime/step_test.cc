// The rules of a step that need no other rank: when the replicas are compared, and when a plan is out of date.
#include <gmock/gmock.h>

#include <random>

#include "runtime/step/row_history.h"
#include "runtime/sync/replica_check.h"

namespace poseidon {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Optional;

/// Three workers' checks of the weights 'a' and 'b'. Only worker 2's 'b' ever differs.
class Replicas {
 public:
  void update(std::uint64_t odd_checksum) {
    for (int worker = 0; worker < 3; ++worker) checks_[worker].note_update(weights(worker, odd_checksum));
  }

  std::optional<ReplicaCheck::Verdict> step(std::uint64_t odd_checksum, const std::set<std::string>& written = {},
                                            bool samples_differ = false) {
    std::vector<ByteString> descriptions;
    for (int worker = 0; worker < 3; ++worker) {
      if (!checks_[worker].begin_step(samples_differ)) continue;
      descriptions.push_back(checks_[worker].describe(weights(worker, odd_checksum), written));
    }
    if (descriptions.empty()) return std::nullopt;
    const ReplicaCheck::Verdict chiefs = checks_[0].judge(descriptions);
    for (int worker = 1; worker < 3; ++worker) EXPECT_EQ(checks_[worker].judge(descriptions).drifted, chiefs.drifted);
    return chiefs;
  }

  /// The verdict of step 2.
  ReplicaCheck::Verdict first_check(std::uint64_t updated, std::uint64_t now,
                                    const std::set<std::string>& written = {}) {
    step(0);
    update(updated);
    return step(now, written).value();
  }

 private:
  static std::vector<Fingerprint> weights(int worker, std::uint64_t odd_checksum) {
    return {{"a", "float32 [2]", 0},
            {"b", "float32 [3]", worker == 2 ? odd_checksum : 0},
            {"cache", std::to_string(worker), odd_checksum * worker}};
  }

  std::vector<ReplicaCheck> checks_{3, {[](int worker) { return "worker " + std::to_string(worker); }, "Look"}};
};

TEST(ReplicaCheck, OverwritesOnlyWhatAnUpdateLeftDifferent) {
  const ReplicaCheck::Verdict drift = Replicas().first_check(7, 7);
  EXPECT_THAT(drift.drifted, ElementsAre("b"));
  EXPECT_THAT(drift.warning, Optional(HasSubstr("diverged in 1 of 3 parameters, first in 'b' on worker 2")));

  const ReplicaCheck::Verdict noise = Replicas().first_check(0, 7);
  EXPECT_THAT(noise.drifted, IsEmpty());
  EXPECT_EQ(noise.warning, std::nullopt);

  for (const ReplicaCheck::Verdict& own : {Replicas().first_check(7, 8), Replicas().first_check(7, 7, {"b"})}) {
    EXPECT_THAT(own.drifted, IsEmpty());
    EXPECT_THAT(own.warning, Optional(HasSubstr("worker 2 differed from the chief in 1 of 3 parameters")));
  }
}

TEST(ReplicaCheck, ComesSoonerAfterADifferenceOrAnUnequalSample) {
  const auto checked_steps = [](int first_unequal, int last_unequal, bool has_samples) {
    Replicas replicas;
    std::vector<int> steps;
    for (int step = 1; step <= 210; ++step) {
      const bool differs = step >= first_unequal && step <= last_unequal;
      if (replicas.step(differs ? 1 : 0, {}, differs && has_samples)) steps.push_back(step);
    }
    return steps;
  };
  EXPECT_THAT(checked_steps(0, 0, true), ElementsAre(2, 102, 202));
  EXPECT_THAT(checked_steps(50, 60, false), ElementsAre(2, 102, 202));
  EXPECT_THAT(checked_steps(50, 60, true), ElementsAre(2, 51, 52, 54, 58, 66, 166));
}

TEST(RowHistory, AsksForANewPlanAfterEightStepsThatAreOffByMoreThanHalf) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const std::int64_t planned = 2 * std::uniform_int_distribution(1, 5000)(random);
    RowHistory history;
    history.note(planned, true, false);
    ASSERT_EQ(history.plan(), planned);
    for (int step = 0; step < 20; ++step) {
      history.note(step % 8 == 7 ? planned * 3 / 2 : planned * 9, true, false);
      ASSERT_FALSE(history.has_changed());
    }
    history.note(planned, true, false);
    for (int step = 1; step <= 8; ++step) {
      history.note(planned * 3 / 2 + 1, true, false);
      ASSERT_EQ(history.has_changed(), step == 8);
    }
    ASSERT_EQ(history.plan(), planned * 3 / 2 + 1);
    ASSERT_FALSE(history.has_changed());
  }
}

TEST(RowHistory, GivesUpFactorsForGoodIfADensePartKeepsComing) {
  RowHistory history;
  for (int step = 0; step < 8; ++step) history.note(64, true, true);
  for (int step = 0; step < 8; ++step) history.note(64, false, false);
  EXPECT_EQ(history.plan(), 0);
}

}  // namespace
}  // namespace poseidon

#include "runtime/checkpoint/origin.h"

#include <gtest/gtest.h>

#include <random>
#include <sstream>
#include <vector>

#include "runtime/checkpoint/checkpoint_format.h"

namespace poseidon {
namespace {

constexpr std::uint32_t chiefs_place = 1;
constexpr std::uint32_t other_place = 2;

/// As in "chosen 1, overruled 2".
std::string source_among(const std::vector<Offer>& offers) {
  const auto [chosen, rival, overruled] = choose_source(offers, chiefs_place);
  if (rival) return "rival " + std::to_string(*rival);
  return (chosen ? "chosen " + std::to_string(*chosen) : "none") +
         (overruled ? ", overruled " + std::to_string(*overruled) : "");
}

TEST(Origin, IsReadFromTheHeaderAlone) {
  const ByteString bytes = encode_checkpoint({.checkpoint = {3}, .origin = {1ULL << 53, 4, 5}}).joined();
  std::istringstream file(std::string(text_of(bytes)) + "values");
  const Origin origin = read_origin(file).value_or(Origin());
  EXPECT_EQ(std::tuple(origin.run, origin.resumes, origin.place), std::tuple(1ULL << 53, 4, 5));
  std::istringstream cut(std::string(text_of(bytes).substr(0, 60)));
  EXPECT_FALSE(read_origin(cut));
}

TEST(Origin, ANewChiefTakesTheCopyAndAPastThatWasGivenUpLoses) {
  EXPECT_EQ(source_among({{}, {}, {90, {7, 0, other_place}}}), "chosen 2");
  EXPECT_EQ(source_among({{100, {7, 0, chiefs_place}}, {95, {7, 1, other_place}}}), "chosen 1");
  EXPECT_EQ(source_among({{95, {7, 1, chiefs_place}}, {100, {7, 0, other_place}}}), "chosen 0");
}

TEST(Origin, WhatTheUserHasRemovedFromTheChiefStaysRemovedButWhatIsDamagedComesBack) {
  const Offer copy{100, {7, 0, chiefs_place}};
  EXPECT_EQ(source_among({{}, copy}), "none, overruled 1");
  EXPECT_EQ(source_among({{90, copy.origin}, copy}), "chosen 0, overruled 1");
  EXPECT_EQ(source_among({{5, {8, 0, chiefs_place}}, copy}), "chosen 0");
  EXPECT_EQ(source_among({{90, copy.origin, /*damaged_step=*/100}, copy}), "chosen 1");
}

TEST(Origin, OnlyTheUserChoosesBetweenRuns) {
  EXPECT_EQ(source_among({{5, {7, 0, chiefs_place}}, {9, {8, 0, other_place}}}), "rival 1");
  EXPECT_EQ(source_among({{9, {7, 0, chiefs_place}}, {5, {8, 0, other_place}}}), "chosen 0");
  EXPECT_EQ(source_among({{}, {9, {7, 0, other_place}}, {5, {8, 0, other_place}}}), "rival 2");
  // Files of releases that kept no origin.
  EXPECT_EQ(source_among({{}, {9}}), "rival 1");
  EXPECT_EQ(source_among({{9}, {9}}), "chosen 0");
}

TEST(Origin, ARunThatIsKnownIsNeverMistakenForAnother) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<Offer> offers(1 + random() % 5);
    for (Offer& offer : offers)
      offer = {static_cast<int>(random() % 4) - 1, {random() % 3, static_cast<int>(random() % 3), other_place}};
    const std::optional<int> chosen = newest_of_run(offers, 1);
    const Offer best = chosen ? offers[*chosen] : Offer();
    EXPECT_EQ(best.origin.run, chosen ? 1 : 0);
    for (const Offer& offer : offers) {
      if (!offer.has_file() || offer.origin.run != 1) continue;
      EXPECT_GE(std::pair(best.origin.resumes, best.step), std::pair(offer.origin.resumes, offer.step));
    }
  }
}

}  // namespace
}  // namespace poseidon

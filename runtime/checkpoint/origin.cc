#include "runtime/checkpoint/origin.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace poseidon {

std::optional<int> newest_of_run(std::span<const Offer> offers, std::uint64_t run) {
  const auto age = [&](int worker) { return std::pair(offers[worker].origin.resumes, offers[worker].step); };
  std::optional<int> newest;
  for (int worker = 0; worker < std::ssize(offers); ++worker) {
    if (!offers[worker].has_file() || offers[worker].origin.run != run) continue;
    if (!newest || age(worker) > age(*newest)) newest = worker;
  }
  return newest;
}

Source choose_source(std::span<const Offer> offers, std::uint32_t chiefs_place) {
  const Offer& chiefs = offers.front();
  Source source;
  std::vector<Offer> left(offers.begin(), offers.end());
  for (int worker = 1; worker < std::ssize(left); ++worker) {
    Offer& offer = left[worker];
    if (!offer.has_file() || offer.origin.place != chiefs_place) continue;
    const bool is_same_run = !chiefs.has_file() || offer.origin.run == chiefs.origin.run;
    if (is_same_run && offer.step <= std::max(chiefs.step, chiefs.damaged_step)) continue;
    if (is_same_run) source.overruled = worker;
    offer = {};
  }
  const auto first = std::ranges::find_if(left, &Offer::has_file);
  if (first == left.end()) return source;

  const std::uint64_t run = first->origin.run;
  if (run != 0) source.chosen = newest_of_run(left, run);
  if (run == 0 && chiefs.has_file()) source.chosen = 0;
  const std::int64_t step = chiefs.has_file() ? left[source.chosen.value_or(0)].step : -1;
  for (int worker = 1; worker < std::ssize(left) && !source.rival; ++worker) {
    if ((run == 0 || left[worker].origin.run != run) && left[worker].step > step) source.rival = worker;
  }
  return source;
}

}  // namespace poseidon

#include "runtime/updates/weights.h"

#include <algorithm>
#include <cmath>

#include "core/math/half.h"
#include "runtime/job/host_copy.h"

namespace poseidon {
namespace {

/// A write that is so many times as long as an update is no clipping or masking of weights, but replaces them.
constexpr double longest_write = 8;

}  // namespace

SplitWeights::SplitWeights(Job& job, Device& device, std::span<const std::pair<std::string, Tensor>> tensors)
    : job_(job), device_(device), arithmetic_(device.arithmetic()) {
  std::size_t count = 0;
  for (const auto& [name, tensor] : tensors) {
    device.check_holds(tensor, name);
    members_.push_back({name, tensor.dtype, {count, count + tensor.count()}});
    count += (tensor.count() + quantised_block_values - 1) / quantised_block_values * quantised_block_values;
  }
  device.zero(shared_.resize(count * sizeof(float)));
  device.zero(lead_.resize(count * sizeof(BFloat16)));
  for (std::size_t member = 0; member < tensors.size(); ++member) read_shared({member, tensors[member].second.data});
  finish();
}

std::span<float> SplitWeights::shared(Range range) const {
  return {reinterpret_cast<float*>(shared_.bytes().data()) + range.begin, range.size()};
}

Tensor SplitWeights::lead(Range range) const {
  return {lead_.bytes().data() + range.begin * sizeof(BFloat16),
          DType::bfloat16,
          {static_cast<std::int64_t>(range.size())}};
}

Tensor SplitWeights::tensor_at(Place place) const {
  const Member& member = members_.at(place.member);
  return {place.data, member.dtype, {static_cast<std::int64_t>(member.values.size())}};
}

void SplitWeights::read_shared(Place place) {
  arithmetic_.convert(tensor_at(place), flat_tensor(shared(whole(place).values)), 1);
}

void SplitWeights::clear_gaps(Range range, std::span<float> values) const {
  auto member = std::ranges::upper_bound(members_, range.begin, {}, [](const Member& each) { return each.values.end; });
  for (; member != members_.end() && member->values.end < range.end; ++member) {
    const std::size_t next = member + 1 == members_.end() ? range.end : (member + 1)->values.begin;
    arithmetic_.zero(
        std::as_writable_bytes(values.subspan(member->values.end - range.begin, next - member->values.end)));
  }
}

void SplitWeights::apply(SplitAction action, std::span<const Part> parts, std::span<double> results) {
  std::vector<Split> splits;
  splits.reserve(parts.size());
  for (const auto& [place, values, factor] : parts) {
    const Member& member = members_[place.member];
    splits.push_back(
        {static_cast<std::byte*>(place.data) + (values.begin - member.values.begin) * size_of(member.dtype),
         member.dtype, factor, shared(values).data(), lead_.bytes().data() + values.begin * sizeof(BFloat16),
         values.size()});
  }
  arithmetic_.apply(action, splits, results);
}

std::vector<double> SplitWeights::results_of(SplitAction action, std::span<const Part> parts) {
  std::vector<double> results(parts.size());
  apply(action, parts, results);
  if (!parts.empty()) finish();
  return results;
}

std::vector<std::size_t> SplitWeights::note_writes(Places places) {
  std::vector<Part> shown;
  std::vector<Part> unknown;
  for (const Place place : places) (members_.at(place.member).is_shown ? shown : unknown).push_back(whole(place));
  std::vector<Part> to_write;
  for (std::size_t index = 0; const double square : results_of(SplitAction::measure_shown, shown)) {
    (square == 0 ? to_write : unknown).push_back(shown[index++]);
  }

  std::vector<std::size_t> written;
  for (std::size_t index = 0; const double square : results_of(SplitAction::measure, unknown)) {
    const Part& part = unknown[index++];
    Member& member = members_[part.place.member];
    if (square == 0 || (are_replaced_ && member.update_square > 0)) continue;
    are_replaced_ |= !(square <= longest_write * longest_write * member.update_square);
    // A program may update its weights by hand.
    if (!member.has_optimizer) member.update_square = std::isfinite(square) ? square : 0;
    if (are_replaced_) continue;
    // A tensor that was shown has been written to without its lead.
    apply(member.is_shown ? SplitAction::add_write : SplitAction::take_write, {&part, 1});
    to_write.push_back(part);
    written.push_back(part.place.member);
  }
  for (const Part& part : shown) members_[part.place.member].is_shown = false;
  apply(SplitAction::write, to_write);
  if (!to_write.empty()) finish();
  return written;
}

std::pair<std::vector<double>, std::vector<double>> SplitWeights::note_updates(std::span<const Part> parts,
                                                                               std::span<const Part> probes) {
  std::vector<double> probed(probes.size());
  apply(SplitAction::probe, probes, probed);
  std::vector<double> squares = results_of(SplitAction::add_update, parts);
  for (std::size_t index = 0; index < parts.size();) {
    const std::size_t member = parts[index].place.member;
    double square = 0;
    for (; index < parts.size() && parts[index].place.member == member; ++index) square += squares[index];
    if (square == 0) continue;
    members_[member].update_square = std::isfinite(square) ? square : 0;
    members_[member].has_optimizer = true;
  }
  return {std::move(squares), std::move(probed)};
}

void SplitWeights::write(Places places) {
  if (are_replaced_) return;
  std::vector<Part> parts;
  for (const Place place : places) {
    parts.push_back(whole(place));
    members_[place.member].is_shown = false;
  }
  apply(SplitAction::write, parts);
  finish();
}

void SplitWeights::show(Places places) {
  if (are_replaced_) return;
  std::vector<Part> hidden;
  for (const Place place : places) {
    if (!members_.at(place.member).is_shown) hidden.push_back(whole(place));
  }
  for (std::size_t index = 0; const double square : results_of(SplitAction::measure, hidden)) {
    const Part& part = hidden[index++];
    if (square != 0) continue;
    arithmetic_.convert(flat_tensor(shared(part.values)), tensor_at(part.place), 1);
    members_[part.place.member].is_shown = true;
  }
  finish();
}

bool SplitWeights::restore(Place place, ConstBytes saved_shared, ConstBytes saved_lead) {
  const Part part = whole(place);
  const Bytes own_shared = std::as_writable_bytes(shared(part.values));
  const Bytes own_lead = bytes_of(lead(part.values));
  if (saved_shared.size() != own_shared.size() || saved_lead.size() != own_lead.size()) return false;
  upload(job_, device_, saved_shared, own_shared);
  const bool holds_them = results_of(SplitAction::measure_shown, {&part, 1}).front() == 0;
  if (holds_them) upload(job_, device_, saved_lead, own_lead);
  if (!holds_them) read_shared(place);
  finish();
  return members_[place.member].is_shown = holds_them;
}

void SplitWeights::merge(Places places) {
  const Split all{nullptr, DType::float32, 1, shared({}).data(), lead_.bytes().data(), count()};
  arithmetic_.apply(SplitAction::merge, {&all, 1}, {});
  for (const Place place : are_replaced_ ? places : Places()) read_shared(place);
  finish();
}

void SplitWeights::drop_leads() {
  device_.zero(lead_.bytes());
  are_replaced_ = false;
}

}  // namespace poseidon

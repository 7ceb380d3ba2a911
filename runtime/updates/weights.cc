#include "runtime/updates/weights.h"

#include <xxhash.h>

#include <algorithm>
#include <array>

#include "core/code/quantiser.h"
#include "core/math/combine.h"
#include "core/math/default_rounding.h"

namespace poseidon {
namespace {

constexpr std::size_t weight_tile_values = 2048;
/// A write that is so many times as long as an update is no clipping or masking of weights, but replaces them.
constexpr double longest_write = 8;

/// Calls `visit(tile, its offset in the member's tensor in bytes, scratch for its values)`.
template <class Visitor>
void for_each_tile(const SplitWeights::Member& member, Visitor visit) {
  const DefaultRounding rounding;
  std::array<float, weight_tile_values> scratch;
  for (std::size_t begin = member.values.begin; begin < member.values.end; begin += weight_tile_values) {
    const Range tile{begin, std::min(member.values.end, begin + weight_tile_values)};
    visit(tile, (begin - member.values.begin) * size_of(member.dtype), std::span(scratch).first(tile.size()));
  }
}

const std::byte* at(const void* data, std::size_t offset) { return static_cast<const std::byte*>(data) + offset; }

}  // namespace

std::uint64_t checksum_of(const SplitWeights::Member& member, const void* data) {
  return XXH3_64bits(data, member.values.size() * size_of(member.dtype));
}

SplitWeights::SplitWeights(std::span<const std::pair<std::string, Tensor>> tensors) {
  std::size_t count = 0;
  for (const auto& [name, tensor] : tensors) {
    members_.push_back({name, tensor.dtype, {count, count + tensor.count()}});
    count += (tensor.count() + quantised_block_values - 1) / quantised_block_values * quantised_block_values;
  }
  shared_.resize(count);
  lead_.resize(count, BFloat16(0));
  for (std::size_t index = 0; const auto& [name, tensor] : tensors) {
    convert(tensor.dtype, tensor.data, DType::float32, shared(members_[index++].values).data(), tensor.count());
  }
}

void SplitWeights::clear_gaps(Range range, std::span<float> values) const {
  auto member = std::ranges::upper_bound(members_, range.begin, {}, [](const Member& each) { return each.values.end; });
  for (; member != members_.end() && member->values.end < range.end; ++member) {
    const std::size_t next = member + 1 == members_.end() ? range.end : (member + 1)->values.begin;
    std::ranges::fill(values.subspan(member->values.end - range.begin, next - member->values.end), 0.0F);
  }
}

void SplitWeights::add_up(Range tile, std::span<float> sum) {
  convert(DType::bfloat16, lead(tile).data(), DType::float32, sum.data(), sum.size());
  add_scaled(DType::float32, shared(tile).data(), DType::float32, sum.data(), sum.size(), 1);
}

void SplitWeights::for_each_change(const Member& member, const void* data, const Visitor& visit) {
  for_each_tile(member, [&](Range tile, std::size_t offset, std::span<float> change) {
    add_up(tile, change);
    std::array<float, weight_tile_values> rounded;
    convert(DType::float32, change.data(), member.dtype, rounded.data(), tile.size());
    // A NaN that has stayed is no change.
    if (std::memcmp(rounded.data(), at(data, offset), tile.size() * size_of(member.dtype)) == 0) return;
    convert(member.dtype, rounded.data(), DType::float32, change.data(), tile.size(), -1);
    add_scaled(member.dtype, at(data, offset), DType::float32, change.data(), tile.size(), 1);
    visit(tile.begin, change);
  });
}

double SplitWeights::squared_change(const Member& member, const void* data) {
  double square = 0;
  for_each_change(member, data,
                  [&](std::size_t /*first*/, std::span<float> change) { square += squared_length(change); });
  return square;
}

bool SplitWeights::note_writes(Member& member, void* data) {
  const std::optional<std::uint64_t> shown = std::exchange(member.shown, std::nullopt);
  if (shown && *shown == checksum_of(member, data)) {
    overwrite(member, data);
    return false;
  }
  if (are_replaced_ && member.update_square > 0) return false;
  const double square = squared_change(member, data);
  if (square == 0) return false;
  are_replaced_ |= !(square <= longest_write * longest_write * member.update_square);
  // A program may update its weights by hand.
  if (!member.has_optimizer) member.update_square = std::isfinite(square) ? square : 0;
  if (are_replaced_) return false;
  for_each_tile(member, [&](Range tile, std::size_t offset, std::span<float> ahead) {
    convert(DType::float32, shared(tile).data(), DType::float32, ahead.data(), tile.size(), -1);
    add_scaled(member.dtype, at(data, offset), DType::float32, ahead.data(), tile.size(), 1);
    // A tensor that was shown has been written to without its lead.
    if (shown) add_scaled(DType::bfloat16, lead(tile).data(), DType::float32, ahead.data(), tile.size(), 1);
    convert(DType::float32, ahead.data(), DType::bfloat16, lead(tile).data(), tile.size());
  });
  write(member, data);
  return true;
}

void SplitWeights::note_update(Member& member, const void* data, const Visitor& adjust) {
  if (are_replaced_) return;
  double square = 0;
  for_each_change(member, data, [&](std::size_t first, std::span<float> change) {
    adjust(first, change);
    square += squared_length(change);
    BFloat16* const ahead = lead_.data() + first;
    add_scaled(DType::bfloat16, ahead, DType::float32, change.data(), change.size(), 1);
    convert(DType::float32, change.data(), DType::bfloat16, ahead, change.size());
  });
  if (square == 0) return;
  member.update_square = std::isfinite(square) ? square : 0;
  member.has_optimizer = true;
}

void SplitWeights::write(Member& member, void* data) {
  if (!are_replaced_) overwrite(member, data);
}

void SplitWeights::overwrite(Member& member, void* data) {
  member.shown.reset();
  for_each_tile(member, [&](Range tile, std::size_t offset, std::span<float> sum) {
    add_up(tile, sum);
    convert(DType::float32, sum.data(), member.dtype, static_cast<std::byte*>(data) + offset, tile.size());
  });
}

void SplitWeights::show(Member& member, void* data) {
  if (are_replaced_ || member.shown || squared_change(member, data) != 0) return;
  const DefaultRounding rounding;
  convert(DType::float32, shared(member.values).data(), member.dtype, data, member.values.size());
  member.shown = checksum_of(member, data);
}

void SplitWeights::merge(Member& member, const void* data) {
  for_each_tile(member, [&](Range tile, std::size_t offset, std::span<float> sum) {
    add_up(tile, sum);
    if (are_replaced_ && data != nullptr)
      convert(member.dtype, at(data, offset), DType::float32, sum.data(), tile.size());
    std::ranges::copy(sum, shared(tile).begin());
  });
}

void SplitWeights::drop_leads() {
  std::ranges::fill(lead_, BFloat16(0));
  are_replaced_ = false;
}

}  // namespace poseidon

#include "runtime/job/carried.h"

#include <fmt/core.h>

#include "core/math/combine.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

std::string carried_key(std::string_view kind, const std::string& name = {}) {
  return fmt::format("poseidon.carried/{}{}", kind, name);
}

/// The sum of what the checkpoint's workers had under that key, divided by `divisor`.
void add_up(const Checkpoint& checkpoint, const std::string& key, double divisor, Bytes sum) {
  const ConstTensor& chiefs = checkpoint.state.at(key);
  std::vector<Term> terms;
  for (const Checkpoint::Difference& each : checkpoint.differences) {
    const ConstTensor& theirs = each.state.contains(key) ? each.state.at(key) : chiefs;
    if (!each.missing_state.contains(key) && describe(theirs) == describe(chiefs))
      terms.push_back({bytes_of(theirs).data()});
  }
  combine(Operation::sum, chiefs.dtype, terms, divisor, sum);
}

}  // namespace

CarriedError Carried::new_error(const std::string& name, std::size_t count, Device& device,
                                const std::function<void(ConstBytes, Bytes)>& upload) {
  std::erase_if(errors_, [](const auto& each) { return each.second.expired(); });
  std::string key;
  for (int model = 0; key.empty() || errors_.contains(key); ++model) {
    key = carried_key(error, fmt::format("{}/{}", model, name));
  }
  auto values = std::make_shared<ErrorBuffer>(ErrorBuffer{device});
  const Bytes bytes = values->buffer.resize(count * sizeof(float));
  device.zero(bytes);
  if (const auto saved = resumed_.extract(key); saved && saved.mapped().bytes.size() == bytes.size()) {
    upload(saved.mapped().bytes, bytes);
  }
  errors_[key] = values;
  return values;
}

void Carried::add_to(Checkpoint& checkpoint, const Config& config, Compression current,
                     const std::function<Bytes(Device&, Bytes)>& on_host) {
  NamedTensors& state = checkpoint.state;
  for (const auto& [key, kept] : resumed_) state[key] = {kept.bytes.data(), kept.form.dtype, kept.form.shape};
  const auto add = [&](const std::string& key, Device& device, const Tensor& values) {
    state[key] = {on_host(device, bytes_of(values)).data(), values.dtype, values.shape};
  };
  for (const auto& [key, each] : errors_) {
    if (const CarriedError kept = each.lock()) add(key, kept->device, flat_tensor(kept->values()));
  }
  if (const std::shared_ptr<Describe> describe = describe_.lock()) {
    (*describe)([&](std::string_view kind, const std::string& name, Device& device, const Tensor& values) {
      add(carried_key(kind, name), device, values);
    });
  }
  saved_ = {config.compression.value_or(0), static_cast<double>(current.bits), static_cast<double>(current.period)};
  if (current.bits > 0) state[carried_key(compression)] = {saved_.data(), {std::ssize(saved_)}};
}

std::optional<Compression> Carried::compression_in(const Checkpoint& checkpoint, const Config& config) {
  const auto found = checkpoint.state.find(carried_key(compression));
  if (found == checkpoint.state.end()) return std::nullopt;
  const auto [ratio, bits, period] = ByteReader(bytes_of(found->second)).read<decltype(saved_)>();
  if (ratio != config.compression.value_or(0)) return std::nullopt;
  return Compression{static_cast<std::uint16_t>(bits), static_cast<std::uint16_t>(period)};
}

void Carried::take_from(Checkpoint& checkpoint, int workers) {
  const auto is_carried = [](const auto& entry) { return entry.first.starts_with(carried_key("")); };
  resumed_.clear();
  for (const auto& entry : checkpoint.state) {
    const auto& [key, values] = entry;
    if (!is_carried(entry) || (!checkpoint.is_own && key == carried_key(round))) continue;
    const ConstBytes bytes = bytes_of(values);
    Kept& kept = resumed_[key] = {values, {bytes.begin(), bytes.end()}};
    if (checkpoint.is_own) continue;
    // The errors are parts of one mean, and each lead is that of a whole replica.
    if (key.starts_with(carried_key(error))) add_up(checkpoint, key, workers, kept.bytes);
    if (key.starts_with(carried_key(lead))) {
      add_up(checkpoint, key, static_cast<double>(checkpoint.differences.size()), kept.bytes);
    }
  }
  std::erase_if(checkpoint.state, is_carried);
  for (Checkpoint::Difference& each : checkpoint.differences) std::erase_if(each.state, is_carried);
  resumed_.erase(carried_key(compression));
}

const std::vector<std::byte>* Carried::resumed(std::string_view kind, const std::string& name) const {
  const auto found = resumed_.find(carried_key(kind, name));
  return found == resumed_.end() ? nullptr : &found->second.bytes;
}

void Carried::forget_resumed(bool keeps_errors) {
  std::erase_if(resumed_,
                [&](const auto& each) { return !keeps_errors || !each.first.starts_with(carried_key(error)); });
}

}  // namespace poseidon

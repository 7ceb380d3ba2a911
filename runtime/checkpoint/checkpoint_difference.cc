#include "runtime/checkpoint/checkpoint_difference.h"

#include <fmt/core.h>

#include "core/device/device.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

/// By name, a text that differs whenever the entry does.
using Fingerprints = std::map<std::string_view, std::string_view>;

std::string fingerprint(ConstBytes bytes) {
  std::uint64_t sum = 0;
  host_device().checksum(std::span(&bytes, 1), &sum);
  return fmt::format("{:x} {:x}", bytes.size(), sum);
}

std::string fingerprint(const std::string& note) { return fingerprint(bytes_of(note)); }

std::string fingerprint(const ConstTensor& tensor) {
  check_tensor(tensor, "a tensor of the checkpoint");
  return describe(tensor) + fingerprint(bytes_of(tensor));
}

template <class Entries>
void write_fingerprints(ByteString& summary, const Entries& entries) {
  write(summary, entries.size());
  for (const auto& [name, entry] : entries) {
    write_bytes(summary, bytes_of(name));
    write_bytes(summary, bytes_of(fingerprint(entry)));
  }
}

Fingerprints read_fingerprints(ByteReader& summary) {
  Fingerprints fingerprints;
  for (auto left = summary.read<std::size_t>(); left > 0; --left) {
    const std::string_view name = text_of(summary.read_bytes());
    fingerprints[name] = text_of(summary.read_bytes());
  }
  return fingerprints;
}

template <class Entries>
Entries entries_that_differ(Entries entries, const Fingerprints& mine, const Fingerprints& chiefs) {
  std::erase_if(entries, [&](const auto& entry) {
    const auto found = chiefs.find(entry.first);
    return found != chiefs.end() && found->second == mine.at(entry.first);
  });
  return entries;
}

}  // namespace

ByteString summary_of(const Checkpoint& checkpoint) {
  ByteString summary;
  write_fingerprints(summary, checkpoint.model);
  write_fingerprints(summary, checkpoint.notes);
  write_fingerprints(summary, checkpoint.state);
  return summary;
}

Checkpoint::Difference difference_of(const Checkpoint& mine, ConstBytes my_summary, ConstBytes chiefs_summary) {
  ByteReader own(my_summary);
  ByteReader chiefs(chiefs_summary);
  Checkpoint::Difference difference;
  difference.model = entries_that_differ(mine.model, read_fingerprints(own), read_fingerprints(chiefs));
  difference.notes = entries_that_differ(mine.notes, read_fingerprints(own), read_fingerprints(chiefs));
  const Fingerprints chiefs_state = read_fingerprints(chiefs);
  difference.state = entries_that_differ(mine.state, read_fingerprints(own), chiefs_state);
  for (const auto& [name, unused] : chiefs_state) {
    if (!mine.state.contains(std::string(name))) difference.missing_state.emplace(name);
  }
  return difference;
}

void apply_difference(const Checkpoint::Difference& difference, Checkpoint& checkpoint) {
  for (const auto& [name, tensor] : difference.model) checkpoint.model[name] = tensor;
  for (const auto& [name, tensor] : difference.state) checkpoint.state[name] = tensor;
  for (const auto& [name, note] : difference.notes) checkpoint.notes[name] = note;
  for (const std::string& name : difference.missing_state) checkpoint.state.erase(name);
}

}  // namespace poseidon

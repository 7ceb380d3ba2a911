#include "runtime/checkpoint/checkpoint_difference.h"

#include <fmt/core.h>

#include "core/device/device.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

/// By name, a text that differs whenever the entry does.
using EntryPrints = std::map<std::string_view, std::string_view>;

std::string entry_print(ConstBytes bytes) {
  std::uint64_t sum = 0;
  host_device().checksum(std::span(&bytes, 1), &sum);
  return fmt::format("{:x} {:x}", bytes.size(), sum);
}

std::string entry_print(const std::string& note) { return entry_print(bytes_of(note)); }

std::string entry_print(const ConstTensor& tensor) {
  check_tensor(tensor, "a tensor of the checkpoint");
  return describe(tensor) + entry_print(bytes_of(tensor));
}

template <class Entries>
void write_prints(ByteString& summary, const Entries& entries) {
  write(summary, entries.size());
  for (const auto& [name, entry] : entries) {
    write_bytes(summary, bytes_of(name));
    write_bytes(summary, bytes_of(entry_print(entry)));
  }
}

EntryPrints read_prints(ByteReader& summary) {
  EntryPrints prints;
  for (auto left = summary.read<std::size_t>(); left > 0; --left) {
    const std::string_view name = text_of(summary.read_bytes());
    prints[name] = text_of(summary.read_bytes());
  }
  return prints;
}

template <class Entries>
Entries entries_that_differ(Entries entries, const EntryPrints& mine, const EntryPrints& chiefs) {
  std::erase_if(entries, [&](const auto& entry) {
    const auto found = chiefs.find(entry.first);
    return found != chiefs.end() && found->second == mine.at(entry.first);
  });
  return entries;
}

}  // namespace

ByteString summary_of(const Checkpoint& checkpoint) {
  ByteString summary;
  write_prints(summary, checkpoint.model);
  write_prints(summary, checkpoint.notes);
  write_prints(summary, checkpoint.state);
  return summary;
}

Checkpoint::Difference difference_of(const Checkpoint& mine, ConstBytes my_summary, ConstBytes chiefs_summary) {
  ByteReader own(my_summary);
  ByteReader chiefs(chiefs_summary);
  Checkpoint::Difference difference;
  difference.model = entries_that_differ(mine.model, read_prints(own), read_prints(chiefs));
  difference.notes = entries_that_differ(mine.notes, read_prints(own), read_prints(chiefs));
  const EntryPrints chiefs_state = read_prints(chiefs);
  difference.state = entries_that_differ(mine.state, read_prints(own), chiefs_state);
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

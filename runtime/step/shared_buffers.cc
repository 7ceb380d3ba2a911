#include "runtime/step/shared_buffers.h"

#include <xxhash.h>

#include <array>
#include <atomic>
#include <unordered_map>

#include "core/gpu/gpu_device.h"
#include "runtime/job/job.h"
#include "runtime/step/adapter.h"

namespace poseidon {
namespace {

/// How a buffer is known to the other workers.
struct BufferSum {
  std::uint64_t key = 0;  ///< A hash of its name, its form and where it lies.
  std::uint64_t checksum = 0;
};

std::uint64_t key_of(const SharedBuffers::Entry& entry) {
  const ByteString text = serialize(std::tuple(entry.name, entry.form, entry.gpu.has_value()));
  return XXH3_64bits(text.data(), text.size());
}

std::string buffers_call() { return "the model's buffers"; }

}  // namespace

class __attribute__((visibility("hidden"))) SharedBuffers::State {
 public:
  /// The buffers on the host, or those on the GPU.
  struct Group {
    Device* device = nullptr;
    std::vector<std::size_t> places;
    std::vector<ConstBytes> runs;
    Buffer checksums;
    Buffer roots_values;
  };

  struct Kept {
    ConstBytes values;
    std::uint64_t checksum = 0;
    std::uint64_t own_checksum = 0;
  };

  explicit State(Job& given) : job(given) {}

  void wait_for_gpu() {
    if (std::exchange(is_summing_on_gpu, false)) job.catch_up(*on_gpu().device, buffers_call());
  }

  void read_checksums() {
    for (const Group& group : groups) {
      ByteReader reader(group.checksums.bytes());
      for (const std::size_t place : group.places) sums[place].checksum = reader.read<std::uint64_t>();
    }
  }

  static Task keep(std::shared_ptr<State> self, Task summed, int root) {
    co_await summed;
    self->read_checksums();
    Task roll_call = self->job.workers().allgather(self->id, serialize(self->sums), self->everyones_sums_);
    co_await roll_call;
    const Differing differing = self->find_differing(root);
    for (std::size_t number = 0; number < self->groups.size(); ++number) {
      if (differing[number].empty()) continue;
      Task broadcast = self->bring(self->groups[number], differing[number], root, self->id.plus(1 + number));
      co_await broadcast;
    }
    self->is_travelling = false;
  }

  Group& on_gpu() { return groups[1]; }

  Job& job;
  std::vector<Entry> entries;
  std::vector<BufferSum> sums;
  std::unordered_map<std::uint64_t, std::size_t> places_by_key;
  std::array<Group, 2> groups;
  std::unordered_map<std::uint64_t, Kept> kept_by_key;
  bool is_summing_on_gpu = false;
  MessageId id;
  std::atomic<bool> is_travelling = false;

 private:
  /// For each group, in the root's order, with the root's checksums.
  using Differing = std::array<std::vector<BufferSum>, 2>;

  [[nodiscard]] Differing find_differing(int root) const {
    struct Tally {
      std::size_t workers = 0;
      bool differs = false;
    };
    std::vector<Tally> tallies(entries.size());
    for (const ByteString& payload : everyones_sums_) {
      for (const BufferSum& theirs : deserialize<std::vector<BufferSum>>(payload)) {
        const auto found = places_by_key.find(theirs.key);
        if (found == places_by_key.end()) continue;
        ++tallies[found->second].workers;
        tallies[found->second].differs |= theirs.checksum != sums[found->second].checksum;
      }
    }
    Differing differing;
    for (const BufferSum& roots : deserialize<std::vector<BufferSum>>(everyones_sums_[root])) {
      if (!places_by_key.contains(roots.key)) continue;
      const std::size_t place = places_by_key.at(roots.key);
      if (tallies[place].workers < everyones_sums_.size() || !tallies[place].differs) continue;
      differing[entries[place].gpu ? 1 : 0].push_back(roots);
    }
    return differing;
  }

  /// All of them travel as one run of bytes, in which each is aligned for a GPU's widest load.
  Task bring(Group& group, const std::vector<BufferSum>& wanted, int root, MessageId message) {
    const auto own_bytes = [&](const BufferSum& roots) { return entries[places_by_key.at(roots.key)].bytes; };
    const auto padded = [](Bytes bytes) { return (bytes.size() + 15) / 16 * 16; };
    std::size_t size_bytes = 0;
    for (const BufferSum& roots : wanted) size_bytes += padded(own_bytes(roots));
    Task reservation = group.device->reserve(group.roots_values, size_bytes);
    co_await reservation;

    std::vector<Copy> copies;
    Bytes rest = group.roots_values.bytes();
    for (const BufferSum& roots : wanted) {
      const Bytes own = own_bytes(roots);
      const Bytes slot = std::exchange(rest, rest.subspan(padded(own))).first(own.size());
      const std::uint64_t own_checksum = sums[places_by_key.at(roots.key)].checksum;
      if (own_checksum != roots.checksum) kept_by_key[roots.key] = {slot, roots.checksum, own_checksum};
      copies.push_back({own, slot});
    }
    if (job.workers().me() == root) {
      Task packing = group.device->copy_each_aside(std::move(copies));
      co_await packing;
    }
    Task broadcast =
        job.collectives().broadcast_after_roll_call(message, root, *group.device, group.roots_values.bytes());
    co_await broadcast;
  }

  std::vector<ByteString> everyones_sums_;
};

SharedBuffers::SharedBuffers(Session& session) : state_(std::make_shared<State>(Adapter::job_of(session))) {}

void SharedBuffers::declare(std::vector<Entry> entries) {
  State& state = *state_;
  state.job.guarded([&] {
    state.wait_for_gpu();
    state.entries = std::move(entries);
    state.sums.clear();
    state.places_by_key.clear();
    for (State::Group& group : state.groups) {
      group.places.clear();
      group.runs.clear();
    }
    for (std::size_t place = 0; place < state.entries.size(); ++place) {
      const Entry& entry = state.entries[place];
      state.places_by_key[state.sums.emplace_back(BufferSum{key_of(entry)}).key] = place;
      State::Group& group = state.groups[entry.gpu ? 1 : 0];
      group.device = entry.gpu ? &state.job.gpu(*entry.gpu) : &host_device();
      group.places.push_back(place);
      group.runs.emplace_back(entry.bytes);
    }
    for (State::Group& group : state.groups) {
      if (group.places.empty()) continue;
      group.checksums = Buffer(group.device->pinned_memory());
      group.checksums.resize_for<std::uint64_t>(group.places.size());
    }
  });
}

bool SharedBuffers::empty() const { return state_->entries.empty(); }

void SharedBuffers::sum(Stream stream) {
  state_->job.guarded([&] {
    for (State::Group& group : state_->groups) {
      if (group.places.empty()) continue;
      group.device->follow(stream);
      group.device->checksum(group.runs, reinterpret_cast<std::uint64_t*>(group.checksums.bytes().data()));
      state_->is_summing_on_gpu |= group.device->is_gpu();
    }
  });
}

void SharedBuffers::start_keeping(int root) {
  State& state = *state_;
  forget_kept();
  state.id = state.job.collectives().next_id();
  Device& slowest = std::exchange(state.is_summing_on_gpu, false) ? *state.on_gpu().device : host_device();
  Task summed = state.job.guarded([&] { return slowest.caught_up(); });
  state.is_travelling = true;
  state.job.engine().start(State::keep(state_, std::move(summed), root));
}

void SharedBuffers::finish_keeping() {
  if (!state_->is_travelling) return;
  state_->job.engine().wait([&] { return !state_->is_travelling; }, {state_->id.channel, buffers_call});
}

void SharedBuffers::forget_kept() { state_->kept_by_key.clear(); }

std::vector<std::size_t> SharedBuffers::kept() const {
  std::vector<std::size_t> places;
  for (std::size_t place = 0; place < state_->sums.size(); ++place) {
    if (state_->kept_by_key.contains(state_->sums[place].key)) places.push_back(place);
  }
  return places;
}

std::vector<std::size_t> SharedBuffers::take_kept(Stream stream) {
  State& state = *state_;
  sum(stream);
  std::vector<std::size_t> taken;
  state.job.guarded([&] {
    state.wait_for_gpu();
    state.read_checksums();
    for (const State::Group& group : state.groups) {
      std::vector<Copy> copies;
      for (const std::size_t place : group.places) {
        BufferSum& own = state.sums[place];
        const auto kept = state.kept_by_key.find(own.key);
        if (kept == state.kept_by_key.end() || kept->second.own_checksum != own.checksum) continue;
        copies.push_back({kept->second.values, state.entries[place].bytes});
        own.checksum = kept->second.checksum;
        taken.push_back(place);
      }
      if (copies.empty()) continue;
      group.device->copy_each(copies);
      group.device->lead(stream);
    }
  });
  forget_kept();
  return taken;
}

std::vector<Fingerprint> SharedBuffers::fingerprints() const {
  std::vector<Fingerprint> result;
  for (const Entry& entry : state_->entries) {
    result.push_back({entry.name, entry.form, state_->sums[result.size()].checksum});
  }
  return result;
}

std::uint64_t SharedBuffers::checksum() const {
  return XXH3_64bits(state_->sums.data(), state_->sums.size() * sizeof(BufferSum));
}

}  // namespace poseidon

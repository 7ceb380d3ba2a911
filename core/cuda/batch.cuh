// One kernel for many small pieces of work, the *items*. `work.threads_of(item)` says how many threads one takes, and
// each of them calls `work(item, thread, threads)`.
#pragma once

#include <vector>

#include "core/cuda/launch.cuh"

namespace poseidon::cuda {

/// As many items as fit in the 4 KiB of a kernel's arguments. Item k has the threads from `firsts[k]` to `firsts[k +
/// 1]`.
template <class Work, class Item>
struct Batch {
  static constexpr std::size_t most_items = 3900 / (sizeof(Item) + sizeof(std::size_t));

  Work work;  ///< First, since GCC 12 clears the wrong bytes for padding after a long array, as the tests ask it to.
  Item items[most_items];
  std::size_t firsts[most_items + 1];
  std::size_t count;

  __device__ void operator()(std::size_t thread) const {
    std::size_t low = 0;
    for (std::size_t high = count; high - low > 1;) {
      const std::size_t middle = (low + high) / 2;
      if (firsts[middle] <= thread) {
        low = middle;
      } else {
        high = middle;
      }
    }
    work(items[low], thread - firsts[low], firsts[low + 1] - firsts[low]);
  }
};

template <class Work, class Item>
void in_batches(cudaStream_t stream, const std::vector<Item>& items, Work work) {
  for (auto next = items.begin(); next != items.end();) {
    Batch<Work, Item> batch{};
    batch.work = work;
    for (; next != items.end() && batch.count < Batch<Work, Item>::most_items; ++next) {
      if (Work::threads_of(*next) == 0) continue;
      batch.items[batch.count] = *next;
      batch.firsts[batch.count + 1] = batch.firsts[batch.count] + Work::threads_of(*next);
      ++batch.count;
    }
    for_each(stream, batch.firsts[batch.count], batch);
  }
}

}  // namespace poseidon::cuda

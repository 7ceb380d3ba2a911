#include "core/gpu/nccl_group.h"

#include <algorithm>

#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

constexpr std::size_t largest_slice_bytes = 64 * mebibyte;

Tensor run_of(const Tensor& values, Range range) {
  return {bytes_of(values, range).data(), values.dtype, {static_cast<std::int64_t>(range.size())}};
}

}  // namespace

NcclGroup::NcclGroup(const Communicator& workers, Driver& driver, GpuThread& thread)
    : workers_(workers), driver_(driver), thread_(thread), slice_bytes_(largest_slice_bytes) {
  workers.transport().listen(turn_channel, [this](int /*peer*/, ConstBytes payload) {
    turns_.push_back(ByteReader(payload).read<MessageId>());
    for (const int child : workers_.branch().children)
      workers_.transport().send_control(child, {turn_channel}, payload);
    advance();
  });
}

Task NcclGroup::connect(ByteString id) {
  return thread_.run(Queue::traffic,
                     [this, id = std::move(id)] { thread_.connect(id, workers_.me(), workers_.size()); });
}

void NcclGroup::fit_link(double bytes_per_s, std::size_t call_bytes) {
  link_bytes_per_s_ = bytes_per_s;
  // A slice pays for a ring's latency, which grows with the workers.
  slice_bytes_ = std::min(std::max(call_bytes, workers_.size() * 2 * mebibyte), largest_slice_bytes);
}

Task NcclGroup::take_turn(MessageId id, Priority priority, Slice slice) {
  const std::size_t size_bytes = slice.size_bytes;
  Latch done;
  done.add();
  slice.done = &done;
  slices_.emplace(id, std::move(slice));
  if (workers_.me() == 0) without_turn_.emplace(priority, id);
  advance();
  co_await done;
  launched_bytes_ -= size_bytes;
  advance();
}

void NcclGroup::advance() {
  // As in the transport. One more slice is always queued behind the one that travels, so that the link never idles.
  constexpr double window_s = 0.016;
  const std::size_t window_bytes = std::max(slice_bytes_, static_cast<std::size_t>(link_bytes_per_s_ * window_s));
  while (!workers_.transport().is_cancelled()) {
    if (!without_turn_.empty() && launched_bytes_ <= window_bytes) {
      const MessageId& next = turns_.emplace_back(without_turn_.extract(without_turn_.begin()).value().second);
      for (const std::vector<int>* ranks : {&workers_.branch().upper, &workers_.branch().children}) {
        for (const int rank : *ranks) workers_.transport().send_control(rank, {turn_channel}, bytes_of_value(next));
      }
    }
    if (turns_.empty() || !slices_.contains(turns_.front())) return;
    Slice slice = std::move(slices_.extract(turns_.front()).mapped());
    turns_.pop_front();
    launched_bytes_ += slice.size_bytes;
    thread_.start(Queue::traffic, std::move(slice.launch), *slice.done);
    slice.done->count_down();
  }
}

void NcclGroup::weigh(const Tensor& values, const Tensor& weighted, double weight) {
  if (weight == 0) return driver_.zero(bytes_of(weighted), Queue::traffic);
  if (weight != 1 || values.data != weighted.data) driver_.scale(values, weighted, weight, 1, Queue::traffic);
}

void NcclGroup::average(const Tensor& values, double weight, double divisor) {
  weigh(values, values, weight);
  thread_.call_nccl([&](Nccl& nccl) { nccl.allreduce(values); });
  if (divisor != 1) driver_.scale(values, values, 1, divisor, Queue::traffic);
}

/// NCCL would round a 16-bit sum at every hop. So the sums travel as float32, and only their result in 16 bits.
void NcclGroup::average_halves(const Tensor& values, double weight, double divisor) {
  const std::size_t count = values.count();
  const std::size_t share = (count + workers_.size() - 1) / workers_.size();
  const std::size_t padded = share * workers_.size();
  const std::size_t most_values = slice_bytes_ / sizeof(float) + 64 * static_cast<std::size_t>(workers_.size());
  std::byte* scratch = scratch_.resize(most_values * (sizeof(float) + size_of(values.dtype))).data();
  const Tensor sums(scratch, DType::float32, {static_cast<std::int64_t>(padded)});
  const Tensor means(scratch + most_values * sizeof(float), values.dtype, sums.shape);
  const Range mine{share * workers_.me(), share * (workers_.me() + 1)};

  weigh(values, run_of(sums, {0, count}), weight);
  driver_.zero(bytes_of(sums, {count, padded}), Queue::traffic);
  thread_.call_nccl([&](Nccl& nccl) { nccl.reduce_scatter(sums); });
  driver_.scale(run_of(sums, mine), run_of(means, mine), 1, divisor, Queue::traffic);
  thread_.call_nccl([&](Nccl& nccl) { nccl.allgather(bytes_of(means)); });
  driver_.copy(bytes_of(means, {0, count}), bytes_of(values), Queue::traffic);
}

Task NcclGroup::allreduce(const Round& round, Tensor values, std::uint64_t& bytes_sent) {
  const std::size_t sum_bytes = size_of(sum_type(values.dtype));
  const std::size_t slice_values = slice_bytes_ / sum_bytes;
  Latch done;
  for (std::size_t first = 0; first < values.count(); first += slice_values) {
    const Tensor run = run_of(values, {first, std::min(first + slice_values, values.count())});
    const auto launch = [this, run, weight = round.weights[workers_.me()], divisor = round.divisor] {
      if (is_half(run.dtype)) {
        average_halves(run, weight, divisor);
      } else {
        average(run, weight, divisor);
      }
    };
    const MessageId id = round.id.plus(first / slice_values << 32);
    workers_.transport().executor().spawn(take_turn(id, round.priority, {run.count() * sum_bytes, launch}), done);
  }
  bytes_sent += values.count() * (sum_bytes + size_of(values.dtype)) * (workers_.size() - 1) / workers_.size();
  co_await done;
}

Task NcclGroup::broadcast_each(MessageId id, Priority priority, std::vector<Bytes> parts) {
  const std::size_t share_bytes = std::max(slice_bytes_ / parts.size() / mebibyte, std::size_t{1}) * mebibyte;
  Latch done;
  for (std::uint64_t number = 0; !std::ranges::all_of(parts, &Bytes::empty); ++number) {
    Slice slice;
    std::vector<Bytes> shares;
    for (Bytes& rest : parts) {
      shares.push_back(rest.first(std::min(share_bytes, rest.size())));
      rest = rest.subspan(shares.back().size());
      slice.size_bytes += shares.back().size();
    }
    slice.launch = [this, shares] { thread_.call_nccl([&](Nccl& nccl) { nccl.broadcast_each(shares); }); };
    workers_.transport().executor().spawn(take_turn(id.plus(number << 32), priority, std::move(slice)), done);
  }
  co_await done;
}

}  // namespace poseidon

#include "runtime/job/recorder.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/base/log.h"
#include "core/base/serialize.h"
#include "core/scheme/shard_shares.h"
#include "runtime/job/job.h"
#include "runtime/trace/clock_offsets.h"

namespace poseidon {
namespace {

/// Of all ranks together. That is 28 MB for the chief to collect, and about 100 MB of JSON.
constexpr std::size_t most_spans = 500'000;

std::size_t spans_per_rank(int ranks) { return std::max<std::size_t>(most_spans / ranks, 1); }

/// A host's workers send one sum to the servers on other hosts, and get one answer. On a single host, all of it counts.
double trip_tensors(const Placement& placement, int worker) {
  const int host = placement.worker_hosts[worker];
  const auto neighbours = std::ranges::count(placement.worker_hosts, host);
  const std::vector<double> shares = shard_shares(placement);
  double far_share = 0;
  for (std::size_t server = 0; server < shares.size(); ++server) {
    if (placement.server_hosts[server] != host) far_share += shares[server];
  }
  const bool is_one_host = far_share == 0 && neighbours == std::ssize(placement.worker_hosts);
  return is_one_host ? 2 : 2 * far_share / static_cast<double>(neighbours);
}

}  // namespace

int Recorder::chief() const { return job_.workers().peer(0); }

void Recorder::open() {
  Engine& engine = job_.engine();
  Transport& transport = engine.transport();
  const std::string& path = job_.config().trace;
  if (!job_.is_server() && job_.servers().size() > 0) {
    trip_tensors_ = trip_tensors(job_.placement(), job_.workers().me());
  }
  engine.locked([&] {
    transport.listen(recorder_channel,
                     [this](int rank, ConstBytes payload) { reports_[rank] = deserialize<Report>(payload); });
    engine.listen_to_waits([this](const Awaited& awaited, const Waited& waited) { count_wait(awaited, waited); });
    if (!path.empty()) transport.timeline().start(spans_per_rank(transport.size()));
  });
  if (!path.empty()) {
    if (transport.rank() == chief()) trace_file_.emplace(path);
    engine.run(compare_clocks(transport, chief(), clock_offsets_), {clock_channel, [] { return "the ranks' clocks"; }});
  }
  is_open_ = true;
}

std::vector<LayerId> Recorder::register_layers(std::span<const Layer> layers, std::vector<Channel> channels,
                                               std::optional<Rates> rates) {
  const std::lock_guard lock(mutex_);
  if (!training_since_) training_since_ = Clock::now();
  std::vector<LayerId> ids;
  for (const Layer& layer : layers) {
    const auto [entry, is_new] = ids_.try_emplace(layer.name, static_cast<LayerId>(names_.size()));
    if (is_new) names_.push_back(layer.name);
    ids.push_back(entry->second);
  }
  // The chief names the other ranks' spans too, also those from after its own timeline was full.
  if (trace_file_) models_.push_back({{layers.begin(), layers.end()}, ids, std::move(channels), rates});
  return ids;
}

void Recorder::count_exchange(std::uint64_t sent_bytes, std::size_t size_bytes) {
  const double workers = job_.workers().size();
  const std::lock_guard lock(mutex_);
  stats_.traffic_bytes += static_cast<double>(sent_bytes);
  stats_.allreduce_bytes += 2 * static_cast<double>(size_bytes) * (workers - 1) / workers;
}

void Recorder::count_trip_to_servers(std::size_t size_bytes) {
  count_exchange(std::llround(trip_tensors_ * static_cast<double>(size_bytes)), size_bytes);
}

void Recorder::count_wait(const Awaited& awaited, const Waited& waited) {
  job_.timeline().add({.kind = Span::Kind::wait,
                       .channel = awaited.channel,
                       .step = awaited.step,
                       .begin = waited.begin,
                       .end = waited.end,
                       .layer = awaited.layer,
                       .peer = waited.last_peer});
  const std::lock_guard lock(mutex_);
  if (!training_since_) return;
  if (waited.last_peer >= 0)
    stats_.waited_for_rank_s[waited.last_peer] += seconds_between(waited.begin, waited.answered);
  stats_.waited_for_layer_s[awaited.layer] += seconds_between(waited.answered, waited.end);
}

void Recorder::send_to_chief() {
  const std::lock_guard lock(mutex_);
  Report report{stats_, job_.timeline().end()};
  Transport& transport = job_.engine().transport();
  if (transport.rank() != chief()) return transport.send_control(chief(), {recorder_channel}, serialize(report));
  reports_[chief()] = std::move(report);
}

void Recorder::close() {
  const bool was_open = is_open_.exchange(false);
  if (const std::lock_guard lock(mutex_); training_since_) stats_.total_s = seconds_since(*training_since_);
  job_.engine().close(/*patient=*/job_.is_server(), [&] {
    if (was_open) send_to_chief();
  });
  if (!was_open || !job_.is_chief()) return;
  const std::lock_guard lock(mutex_);
  if (stats_.allreduce_bytes > 0) print_summary();
  if (trace_file_) write_trace_file();
  reports_.clear();
}

void Recorder::print_summary() const {
  std::vector<WorkerStats> all_stats;
  for (const auto& [rank, report] : reports_) {
    if (report.stats.total_s > 0) all_stats.push_back(report.stats);
  }
  const auto rank_name = [&](int rank) { return job_.engine().name(rank); };
  for (const std::string& line : summarise(all_stats, names_, rank_name)) log_line(line);
}

void Recorder::write_trace_file() {
  const int size = job_.engine().transport().size();
  Trace trace{opened_, {}, names_, models_, {}};
  for (int rank = 0; rank < size; ++rank) trace.ranks.push_back({job_.engine().name(rank), {}});
  bool is_cut = false;
  for (auto& [rank, report] : reports_) {
    std::vector<Span>& spans = trace.ranks[rank].spans = std::move(report.spans);
    for (Span& span : spans) {
      span.begin -= clock_offsets_[rank];
      span.end -= clock_offsets_[rank];
    }
    std::ranges::stable_sort(spans, {}, &Span::begin);
    is_cut |= spans.size() == spans_per_rank(size);
  }
  for (auto model = models_.rbegin(); model != models_.rend() && !trace.profile; ++model) {
    trace.profile = profile_of(trace.ranks[chief()].spans, *model);
  }

  try {
    trace_file_->save(trace);
  } catch (const Error& error) {
    return log_line(fmt::format("warning: {}", error.what()));  // The training has succeeded all the same.
  }
  log_line(fmt::format("the trace{} is in {}", is_cut ? ", which has only the start of the job," : "",
                       trace_file_->path().string()));
}

}  // namespace poseidon

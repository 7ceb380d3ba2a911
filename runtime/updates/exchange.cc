#include "runtime/updates/exchange.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>

#include "core/gpu/gpu_device.h"
#include "core/keeper/status_page.h"
#include "core/math/combine.h"
#include "runtime/job/agreement.h"
#include "runtime/job/host_copy.h"

namespace poseidon {
namespace {

/// A worker's share of a group is large enough to fill some packets, and a large model has at most some hundred groups.
std::size_t group_values_for(std::size_t count, int workers) {
  constexpr std::size_t share_values = std::size_t{1} << 16;
  constexpr std::size_t most_groups = 512;
  const std::size_t least = share_values * workers;
  return least * (count / most_groups / least + 1);
}

Device& device_behind(Job& job, const std::optional<Gpu>& gpu) {
  if (!gpu) return host_device();
  job.gpu(gpu->index).follow(gpu->stream);
  return job.gpu(gpu->index);
}

}  // namespace

UpdateExchange::UpdateExchange(std::shared_ptr<Job> job, std::span<const std::pair<std::string, Tensor>> tensors,
                               const std::optional<Gpu>& gpu)
    : job_(std::move(job)),
      device_(device_behind(*job_, gpu)),
      weights_(*job_, device_, tensors),
      group_values_(group_values_for(weights_.count(), job_->workers().size())),
      describe_(std::make_shared<Carried::Describe>([this](const Carried::Add& add) { describe(add); })) {
  for (std::size_t begin = 0; begin < weights_.count(); begin += group_values_) {
    ranges_.push_back({begin, std::min(weights_.count(), begin + group_values_)});
  }
  groups_.resize(ranges_.size());
  for (const auto& [name, tensor] : tensors) layers_.push_back({name, {nullptr, tensor.dtype, tensor.shape}});
  progress_.follows_updates = job_->compression().has_exchanged_updates();
  resume(tensors);
  job_->carried().follow(describe_);
}

UpdateExchange::~UpdateExchange() = default;

void UpdateExchange::follow(Stream caller) {
  job_->guarded([&] { device_.follow(caller); });
}

Range UpdateExchange::groups_of(Range values) const {
  return {values.begin / group_values_, (values.end + group_values_ - 1) / group_values_};
}

bool UpdateExchange::note_writes(Places places) {
  const bool were_shown = std::ranges::any_of(weights_.members(), &SplitWeights::Member::is_shown);
  const std::vector<std::size_t> written = weights_.note_writes(places);
  for (const std::size_t member : written) {
    const Range groups = groups_of(weights_.members()[member].values);
    for (std::size_t group = groups.begin; group < groups.end; ++group) groups_[group].has_changed = true;
  }
  return were_shown || !written.empty();
}

void UpdateExchange::note_updates(Places places, std::span<const Adaptation> adaptations) {
  if (samples_ == 0 || weights_.are_replaced()) return;
  struct Probe {
    std::size_t part;
    std::size_t number;
    Adaptation adaptation;
  };
  std::vector<SplitWeights::Part> parts;
  std::vector<SplitWeights::Part> probed;
  std::vector<Probe> probes;
  for (std::size_t index = 0; const Place place : places) {
    Adaptation adaptation = adaptations[index++];
    const bool has_gain = adaptation.forgetting > 0;
    if (progress_.follows_updates) adaptation.forgetting = std::max(adaptation.forgetting, 0.05);
    const SplitWeights::Member& member = weights_.members().at(place.member);
    // The rounding of a 16-bit weight would outweigh what is left of an update without its momentum.
    if (is_half(member.dtype)) adaptation.momentum = 0;
    const Range values = member.values;
    for (std::size_t group = groups_of(values).begin; group < groups_of(values).end; ++group) {
      const Range part{std::max(values.begin, ranges_[group].begin), std::min(values.end, ranges_[group].end)};
      for (std::size_t number = 0; has_gain && number < Gain::probe_count; ++number) {
        const std::size_t at = ranges_[group].begin + Gain::place_of(number, ranges_[group].size(), progress_.rounds);
        if (at < part.begin || at >= part.end) continue;
        probed.push_back({place, {at, at + 1}});
        probes.push_back({parts.size(), number, adaptation});
      }
      const double factor = progress_.share.value_or(1) * (has_gain ? groups_[group].gain.factor() : 1);
      parts.push_back({place, part, static_cast<float>(factor)});
    }
  }

  const auto [squares, updates] = weights_.note_updates(parts, probed);
  const auto group_of = [&](std::size_t part) -> Group& { return groups_[parts[part].values.begin / group_values_]; };
  for (std::size_t part = 0; part < parts.size(); ++part) {
    if (squares[part] != 0) group_of(part).has_changed = true;
  }
  for (std::size_t index = 0; index < probes.size(); ++index) {
    const auto& [part, number, adaptation] = probes[index];
    if (squares[part] != 0) group_of(part).gain.probe(number, static_cast<float>(updates[index]), adaptation);
  }
}

void UpdateExchange::write(Places places) { weights_.write(places); }
void UpdateExchange::show(Places places) { weights_.show(places); }

void UpdateExchange::agree(Places places) {
  NamedValues forms;
  for (const Layer& layer : layers_) {
    forms.emplace_back(fmt::format("parameter {}", forms.size()),
                       fmt::format("'{}' {}", layer.name, poseidon::describe(layer.weights)));
  }
  require_equal_values(*job_, "models", forms);
  channel_ = job_->new_channel();
  const Rates& rates = job_->rates();  // It finds the sites, which are a part of the placement.
  const CostModel costs(job_->placement(), rates);
  entry_ = job_->compression().add(layers_, costs, /*of_updates=*/true);
  job_->print_on_chief(format_plan(layers_, choices_for_updates(layers_, costs, job_->compression().current()), costs));
  job_->recorder().register_layers(layers_, std::vector(layers_.size(), channel_), std::nullopt);
  job_->carried().forget_resumed();

  const Bytes shared = std::as_writable_bytes(weights_.shared({0, weights_.count()}));
  const auto mine = std::tuple(XXH3_64bits(HostCopy(*job_, device_, shared).bytes().data(), shared.size()),
                               progress_.rounds, progress_.steps_in_period, travelling_ != nullptr);
  const auto all = job_->collectives().allgather_values("the start of the exchange of updates", mine);
  if (std::ranges::count(all, mine) == std::ssize(all)) return open_next_round();
  progress_ = {.follows_updates = progress_.follows_updates};
  settle(places);
}

bool UpdateExchange::end_step(Places places, std::int64_t samples) {
  if (channel_ == 0) agree(places);
  if (is_asked_to_stop_) job_->agree_to_stop();
  // The gradients of weights that have just given way are of no use.
  const bool has_given_way = progress_.is_asked_to_settle && settle(places);
  job_->compression().end_step(/*allows_updates=*/true);
  own_status_page().reach_step(own_status_page().step() + 1);
  samples_ = has_given_way ? 0 : samples;
  period_samples_ += samples;
  return ++progress_.steps_in_period >= job_->compression().current().period;
}

std::shared_ptr<UpdateRound> UpdateExchange::new_round() {
  constexpr int mildest_bits = 4;
  const int most_bits = job_->config().compression ? job_->compression().current().bits : mildest_bits;
  return std::make_shared<UpdateRound>(*job_, device_.arithmetic(), MessageId{channel_, progress_.rounds}, ranges_,
                                       most_bits);
}

void UpdateExchange::open_next_round() {
  next_ = new_round();
  next_->open();
}

std::string UpdateExchange::send(const std::string& text) { return send_round({.text = text}); }

std::string UpdateExchange::send_round(RoundNote note) {
  note.samples = std::exchange(period_samples_, 0);
  note.wants_to_settle = weights_.are_replaced();
  note.stops = own_status_page().stop_is_requested;
  for (Group& group : groups_) group.gain.append_probes(progress_.rounds + 1, note.probes);
  const std::shared_ptr<UpdateRound> last = std::exchange(travelling_, next_);
  const int steps = std::exchange(progress_.steps_in_period, 0);
  ++progress_.rounds;
  open_next_round();
  travelling_->send_note(note, job_->compression().current().bits);

  const std::size_t batch_groups = std::max<std::size_t>(device_.arithmetic().batch_values() / group_values_, 1);
  std::uint64_t bytes = 0;
  for (std::size_t first = 0; first < groups_.size(); first += batch_groups) {
    bytes += send_groups({first, std::min(groups_.size(), first + batch_groups)}, last.get(), !note.has_finished);
  }
  job_->finish_arithmetic(device_);
  if (!last) return {};
  bytes_sent_ += bytes;
  job_->recorder().count_exchange(bytes, weights_.count() * sizeof(float) * steps);
  take_notes(last->notes());
  return last->notes().front().text;
}

std::uint64_t UpdateExchange::send_groups(Range groups, UpdateRound* last, bool may_send) {
  Arithmetic& arithmetic = device_.arithmetic();
  const Range values{ranges_[groups.begin].begin, ranges_[groups.end - 1].end};
  // The first groups are the largest, so the scratch grows only while the device has no work.
  const std::span<float> scratch = job_->guarded([&] { return arithmetic.scratch(2 * values.size()); });
  const std::span<float> ahead = scratch.first(values.size());
  const std::span<float> spare = scratch.last(values.size());
  arithmetic.convert(weights_.lead(values), flat_tensor(ahead), 1);
  if (last != nullptr) last->subtract_own(groups, ahead);
  weights_.clear_gaps(values, ahead);
  arithmetic.convert(flat_tensor(ahead), flat_tensor(spare), 1);
  for (std::size_t group = groups.begin; group < groups.end; ++group) {
    if (std::exchange(groups_[group].has_changed, false) && may_send) travelling_->note_news(group);
  }
  travelling_->encode(groups, spare);
  job_->finish_arithmetic(device_);
  // Groups leave before their last round is awaited, so that the link has work all the while.
  travelling_->send(groups);
  if (last == nullptr) return 0;
  last->wait_for(groups);
  last->add_mean(groups, weights_.shared(values));
  last->add_remainder(groups, ahead);
  arithmetic.convert(flat_tensor(ahead), weights_.lead(values), 1);
  return last->bytes_sent(groups);
}

void UpdateExchange::take_notes(const std::vector<RoundNote>& notes) {
  // Workers may send a round at different points, so they act on these at their next `end_step`.
  progress_.is_asked_to_settle |= std::ranges::any_of(notes, &RoundNote::wants_to_settle);
  is_asked_to_stop_ |= std::ranges::any_of(notes, &RoundNote::stops);
  double all_samples = 0;
  for (const RoundNote& note : notes) all_samples += static_cast<double>(note.samples);
  if (all_samples > 0) {
    const double share = static_cast<double>(notes[job_->workers().me()].samples * std::ssize(notes)) / all_samples;
    progress_.share = std::lerp(progress_.share.value_or(share), share, 0.2);
  }
  std::vector<std::span<const std::uint16_t>> probes(notes.size());
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    for (std::size_t worker = 0; worker < notes.size(); ++worker) {
      probes[worker] = std::span(notes[worker].probes).subspan(group * Gain::probe_count, Gain::probe_count);
    }
    groups_[group].gain.follow(probes, job_->compression().current().period);
  }
}

void UpdateExchange::finish(Places places) {
  if (channel_ == 0) agree(places);
  // This round tells a worker that is still training from one that is late. What has not left comes in the exact mean.
  note_writes(places);
  send_round({.has_finished = true});
  write(places);
  const std::vector<RoundNote>& notes = travelling_->notes();
  if (const auto other = std::ranges::find(notes, false, &RoundNote::has_finished); other != notes.end()) {
    throw WorkerFinished(fmt::format("{} waits for the workers to meet, but {} has taken another step",
                                     job_->worker_name(job_->workers().me()),
                                     job_->worker_name(static_cast<int>(other - notes.begin()))));
  }
  settle(places);
}

bool UpdateExchange::settle(Places places) {
  note_writes(places);
  weights_.merge(places);
  HostCopy copy(*job_, device_, std::as_writable_bytes(weights_.shared({0, weights_.count()})));
  const Tensor shared(copy.bytes().data(), DType::float32, {static_cast<std::int64_t>(weights_.count())});
  const std::vector<SplitWeights::Member>& members = weights_.members();
  std::pair<bool, std::vector<std::uint64_t>> mine{weights_.are_replaced(), {}};
  for (const SplitWeights::Member& member : members) {
    const Bytes bytes = bytes_of(shared, member.values);
    mine.second.push_back(XXH3_64bits(bytes.data(), bytes.size()));
  }
  const auto all = job_->collectives().allgather_values("the mean of the replicas", mine);
  const auto replacers = std::ranges::count_if(all, [](const auto& theirs) { return theirs.first; });
  const bool gives_way = replacers > 0 && !weights_.are_replaced();

  // Neighbours that differ go in one call.
  std::vector<Range> runs(1);
  for (std::size_t index = 0; index < members.size(); ++index) {
    const bool differs =
        std::ranges::any_of(all, [&](const auto& theirs) { return theirs.second[index] != mine.second[index]; });
    if (differs)
      runs.back() = {runs.back().size() > 0 ? runs.back().begin : members[index].values.begin,
                     members[index].values.end};
    if (!differs && runs.back().size() > 0) runs.emplace_back();
  }
  for (const Range& run : runs) {
    if (run.size() == 0) continue;
    const Tensor values(bytes_of(shared, run).data(), DType::float32, {static_cast<std::int64_t>(run.size())});
    if (gives_way) zero_out(bytes_of(values));
    job_->collectives().allreduce(values, Reduction::sum);
    const auto divisor = static_cast<double>(replacers > 0 ? replacers : std::ssize(all));
    combine(Operation::sum, DType::float32, std::array{Term{bytes_of(values).data()}}, divisor, bytes_of(values));
  }

  copy.write_back();
  weights_.drop_leads();
  write(places);
  // What travels is in the mean already.
  travelling_.reset();
  progress_.is_asked_to_settle = false;
  if (!next_) open_next_round();
  return gives_way;
}

std::uint64_t UpdateExchange::bytes_sent(std::size_t index) {
  const double share =
      static_cast<double>(weights_.members().at(index).values.size()) / static_cast<double>(weights_.count());
  return static_cast<std::uint64_t>(share * static_cast<double>(bytes_sent_));
}

}  // namespace poseidon

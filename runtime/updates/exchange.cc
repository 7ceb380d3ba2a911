#include "runtime/updates/exchange.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>

#include "core/code/quantiser.h"
#include "core/keeper/status_page.h"
#include "core/math/default_rounding.h"
#include "runtime/job/agreement.h"

namespace poseidon {
namespace {

/// A worker's share of a group is large enough to fill some packets, and a large model has at most some hundred groups.
std::size_t group_values_for(std::size_t count, int workers) {
  constexpr std::size_t share_values = std::size_t{1} << 16;
  constexpr std::size_t most_groups = 512;
  const std::size_t least = share_values * workers;
  return least * (count / most_groups / least + 1);
}

}  // namespace

UpdateExchange::UpdateExchange(std::shared_ptr<Job> job, std::span<const std::pair<std::string, Tensor>> tensors)
    : job_(std::move(job)),
      weights_(tensors),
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

void UpdateExchange::note_writes(std::size_t index, void* data) {
  SplitWeights::Member& member = weights_.members().at(index);
  if (!weights_.note_writes(member, data)) return;
  for (std::size_t group = member.values.begin / group_values_; group * group_values_ < member.values.end; ++group) {
    groups_[group].has_changed = true;
  }
}

void UpdateExchange::note_update(std::size_t index, const void* data, double forgetting) {
  if (samples_ == 0) return;
  if (forgetting > 0 && progress_.follows_updates) forgetting = std::max(forgetting, 0.05);
  weights_.note_update(weights_.members().at(index), data, [&](std::size_t first, std::span<float> update) {
    while (!update.empty()) {
      const Range range = ranges_[first / group_values_];
      Group& group = groups_[first / group_values_];
      const std::span<float> part = update.first(std::min(update.size(), range.end - first));
      group.has_changed = true;
      if (forgetting > 0) group.gain.probe(progress_.rounds, range.size(), first - range.begin, part, forgetting);
      const double factor = progress_.share.value_or(1) * (forgetting > 0 ? group.gain.factor() : 1);
      if (factor != 1) convert(DType::float32, part.data(), DType::float32, part.data(), part.size(), factor);
      first += part.size();
      update = update.subspan(part.size());
    }
  });
}

void UpdateExchange::write(std::size_t index, void* data) { weights_.write(weights_.members().at(index), data); }
void UpdateExchange::show(std::size_t index, void* data) { weights_.show(weights_.members().at(index), data); }

void UpdateExchange::agree(Places places) {
  NamedValues forms;
  for (const Layer& layer : layers_) {
    forms.emplace_back(fmt::format("parameter {}", forms.size()),
                       fmt::format("'{}' {}", layer.name, poseidon::describe(layer.weights)));
  }
  require_equal_values(*job_, "models", forms);
  channel_ = job_->new_channel();
  const CostModel costs(job_->placement(), job_->rates());
  entry_ = job_->compression().add(layers_, costs, /*of_updates=*/true);
  job_->print_on_chief(format_plan(layers_, choices_for_updates(layers_, costs, job_->compression().current()), costs));
  job_->recorder().register_layers(layers_, std::vector(layers_.size(), channel_), std::nullopt);
  job_->carried().forget_resumed();

  const std::span<const float> shared = weights_.shared({0, weights_.count()});
  const auto mine = std::tuple(XXH3_64bits(shared.data(), shared.size_bytes()), progress_.rounds,
                               progress_.steps_in_period, travelling_ != nullptr);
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
  return std::make_shared<UpdateRound>(*job_, MessageId{channel_, progress_.rounds}, ranges_, most_bits);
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
  for (Group& group : groups_) group.gain.append_probes(note.probes);
  const std::shared_ptr<UpdateRound> last = std::exchange(travelling_, next_);
  const int steps = std::exchange(progress_.steps_in_period, 0);
  ++progress_.rounds;
  open_next_round();
  travelling_->send_note(note, job_->compression().current().bits);

  const DefaultRounding rounding;
  std::uint64_t bytes = 0;
  // A group leaves before its last round is awaited, so that the link has work all the while.
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    const std::span<BFloat16> lead = weights_.lead(ranges_[group]);
    scratch_.resize(2 * lead.size());
    const std::span<float> ahead = std::span(scratch_).first(lead.size());
    const std::span<float> spare = std::span(scratch_).last(lead.size());
    convert(DType::bfloat16, lead.data(), DType::float32, ahead.data(), lead.size());
    if (last) last->subtract_own(group, ahead);
    weights_.clear_gaps(ranges_[group], ahead);
    std::ranges::copy(ahead, spare.begin());
    travelling_->send(group, spare, std::exchange(groups_[group].has_changed, false) && !note.has_finished);
    if (!last) continue;
    last->wait_for(group);
    last->add_mean(group, weights_.shared(ranges_[group]));
    last->add_remainder(group, ahead);
    convert(DType::float32, ahead.data(), DType::bfloat16, lead.data(), lead.size());
    bytes += last->bytes_sent(group);
  }
  if (!last) return {};
  bytes_sent_ += bytes;
  job_->recorder().count_exchange(bytes, weights_.count() * sizeof(float) * steps);
  take_notes(last->notes());
  return last->notes().front().text;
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
  for_each_tensor(places, &UpdateExchange::note_writes);
  send_round({.has_finished = true});
  for_each_tensor(places, &UpdateExchange::write);
  const std::vector<RoundNote>& notes = travelling_->notes();
  if (const auto other = std::ranges::find(notes, false, &RoundNote::has_finished); other != notes.end()) {
    throw WorkerFinished(fmt::format("{} waits for the workers to meet, but {} has taken another step",
                                     job_->worker_name(job_->workers().me()),
                                     job_->worker_name(static_cast<int>(other - notes.begin()))));
  }
  settle(places);
}

void UpdateExchange::for_each_tensor(Places places, void (UpdateExchange::*method)(std::size_t, void*)) {
  for (std::size_t index = 0; index < places.size(); ++index) {
    if (places[index] != nullptr) (this->*method)(index, places[index]);
  }
}

bool UpdateExchange::settle(Places places) {
  for_each_tensor(places, &UpdateExchange::note_writes);
  std::vector<SplitWeights::Member>& members = weights_.members();
  std::pair<bool, std::vector<std::uint64_t>> mine{weights_.are_replaced(), {}};
  for (std::size_t index = 0; index < members.size(); ++index) {
    weights_.merge(members[index], places[index]);
    const std::span<const float> values = weights_.shared(members[index].values);
    mine.second.push_back(XXH3_64bits(values.data(), values.size_bytes()));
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
    const Tensor values(weights_.shared(run).data(), {static_cast<std::int64_t>(run.size())});
    if (gives_way) zero_out(bytes_of(values));
    job_->collectives().allreduce(values, Reduction::sum);
    const auto divisor = static_cast<double>(replacers > 0 ? replacers : std::ssize(all));
    combine(Operation::sum, DType::float32, std::array{Term{bytes_of(values).data()}}, divisor, bytes_of(values));
  }

  weights_.drop_leads();
  for_each_tensor(places, &UpdateExchange::write);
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

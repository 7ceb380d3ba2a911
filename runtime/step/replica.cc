#include "runtime/step/replica.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/code/packing.h"
#include "core/math/tensor_view.h"
#include "runtime/job/job.h"
#include "runtime/plan/schemes.h"
#include "runtime/step/adapter.h"

namespace poseidon {
namespace {

/// A sparse gradient as the plan takes it: a matrix with a row for each place along the sparse dimensions.
Parameter as_rows(Parameter parameter, int sparse_dims, bool needs_own_name) {
  Shape matrix{1, 1};
  for (int dim = 0; const std::int64_t extent : parameter.weights.shape) matrix[dim++ < sparse_dims ? 0 : 1] *= extent;
  parameter.weights.shape = matrix;
  parameter.factors = FactorKind::sparse;
  parameter.factor_type.reset();
  if (needs_own_name) parameter.name += fmt::format(" (sparse in {})", sparse_dims);
  return parameter;
}

/// The names whose common parts are not the same in all reports.
std::set<std::string> unlike_common_parts(std::span<const StepReport* const> reports) {
  std::set<std::string> names;
  for (const StepReport* report : reports.subspan(1)) {
    std::vector<std::pair<std::string, std::uint64_t>> unlike;
    std::ranges::set_symmetric_difference(reports.front()->common, report->common, std::back_inserter(unlike));
    for (const auto& [name, number] : unlike) names.insert(name);
  }
  return names;
}

}  // namespace

Replica::Replica(Session& session)
    : session_(session),
      replica_check_([&session](int worker) { return Adapter::worker_name(session, worker); },
                     "They are left as they are, as DDP would leave them"),
      buffers_(session) {}

Replica::~Replica() = default;

void Replica::set_parameters(const std::vector<std::pair<Key, Parameter>>& parameters) {
  listed_.clear();
  keys_.clear();
  for (const auto& [key, parameter] : parameters) {
    entries_[key].parameter = parameter;
    listed_.push_back(key);
    keys_[parameter.name] = key;
  }
}

void Replica::set_samples(std::int64_t samples) {
  if (model_) model_->set_samples(samples);
  samples_ = samples;
}

void Replica::expect_factors(Key key, DType type, bool allow_tf32) {
  entries_.at(key).factor_type = type;
  entries_.at(key).allow_tf32 = allow_tf32;
}

void Replica::push_input(Key key, const ConstTensor& input, Stream stream) {
  const Route& route = entries_.at(key).routes[dense];
  if (route.index) model_->push_input(*route.index, input, stream);
}

bool Replica::add(Key key, Part part, Stream stream) {
  Entry& entry = entries_.at(key);
  const bool is_dense = part.sparse_dims == dense;
  entry.has_dense |= is_dense && part.gradient.has_dense;
  entry.has_gradient |= is_dense && (part.gradient.has_dense || !part.gradient.factors.empty());
  Route& route = entry.routes[part.sparse_dims];
  if (!is_dense) route.sparse_rows = part.gradient.factors.at(0).output_gradient.shape.at(0);
  const bool leaves = route.index && !route.sent;
  if (leaves) {
    push(route, part, stream);
  } else {
    route.held.push_back(std::move(part));
  }
  return leaves;
}

void Replica::push(Route& route, const Part& part, Stream stream) {
  model_->push(route.index.value(), part.gradient, stream);
  route.sent = part.ticket;
}

std::uint64_t Replica::bytes_sent(Key key) const {
  std::uint64_t bytes = 0;
  for (const auto& [sparse_dims, route] : entries_.at(key).routes) {
    if (route.index) bytes += model_->bytes_sent(*route.index);
  }
  return bytes;
}

void Replica::read_rows(Key key, int sparse_dims, const Tensor& indices, const Tensor& values, Stream stream) {
  model_->read_rows(entries_.at(key).routes.at(sparse_dims).index.value(), indices, values, stream);
}

const StepReport& Replica::report(std::int64_t samples, bool takes_part) {
  if (report_) return *report_;
  set_samples(samples);
  Summary summary = summarise(takes_part);
  stream_ = summary.stream;
  StepReport report{{}, 0, false, !buffers_.empty(), {}, summary.starts_step, summary.sample, std::move(summary.note)};
  for (const auto& [key, number] : summary.common) report.common[entries_.at(key).parameter.name] = number;
  for (const Key key : listed_) {
    Entry& entry = entries_.at(key);
    if (entry.has_gradient && entry.parameter.factors != FactorKind::none) {
      entry.history.note(entry.rows, entry.goes_by_factors, entry.goes_by_factors && entry.has_dense);
    }
    report.rows_have_changed |= entry.history.has_changed();
    for (const auto& [sparse_dims, route] : entry.routes) {
      if (!route.index && !route.held.empty()) report.unplanned.emplace_back(entry.parameter.name, sparse_dims);
      report.later_rounds = std::max(report.later_rounds, route.held.size());
    }
  }
  start_round();
  return report_.emplace(std::move(report));
}

void Replica::start_round() {
  std::vector<Key> without_part;
  for (const auto& [key, sparse_dims, route] : planned_) {
    if (route->sent) continue;
    if (!route->held.empty()) {
      push(*route, route->held.front(), stream_);
      route->held.erase(route->held.begin());
    } else if (sparse_dims == dense) {
      without_part.push_back(key);
    } else {
      push(*route, {{{}, /*has_dense=*/false}}, stream_);
    }
  }
  if (!without_part.empty()) add_parts(without_part, /*are_common=*/false);
}

void Replica::finish_round(bool is_only_round) {
  while (model_) {
    const std::vector<std::pair<std::size_t, bool>> means = model_->wait_some(stream_);
    if (means.empty()) return;
    std::vector<std::size_t> whole;
    for (const auto& [index, exists] : means) {
      const auto& [key, sparse_dims, route] = planned_[index];
      const std::size_t ticket = std::exchange(route->sent, std::nullopt).value();
      if (!exists) continue;
      if (sparse_dims == dense) {
        (is_only_round && entries_.at(key).routes.size() == 1 ? whole : means_).push_back(ticket);
      } else {
        receive_rows(key, sparse_dims, model_->row_count(index));
      }
    }
    if (!whole.empty()) receive_whole(whole);
  }
}

bool Replica::is_planned(const std::string& name) const {
  if (!keys_.contains(name)) return false;
  const std::map<int, Route>& routes = entries_.at(keys_.at(name)).routes;
  return routes.contains(dense) && routes.at(dense).index;
}

void Replica::exchange(std::span<const StepReport* const> reports, bool takes_part) {
  std::set<std::pair<std::string, int>> unplanned;
  std::size_t later_rounds = 0;
  for (const StepReport* report : reports) {
    unplanned.insert(report->unplanned.begin(), report->unplanned.end());
    later_rounds = std::max(later_rounds, report->later_rounds);
  }
  const std::set<std::string> unlike = unlike_common_parts(reports);
  std::vector<Key> own_unlike;
  for (const std::string& name : unlike) {
    if (!is_planned(name)) unplanned.emplace(name, dense);
    if (takes_part && report_->common.contains(name)) own_unlike.push_back(keys_.at(name));
  }

  finish_round(/*is_only_round=*/later_rounds == 0 && unlike.empty());
  buffers_.finish_keeping();
  if (!unplanned.empty() || std::ranges::any_of(reports, &StepReport::rows_have_changed)) plan(unplanned);
  if (!own_unlike.empty()) add_parts(own_unlike, /*are_common=*/true);
  for (std::size_t round = 0; round < later_rounds + (unlike.empty() ? 0 : 1); ++round) {
    start_round();
    finish_round();
  }
}

/// A parameter stays in the plan while it has no gradient, as a frozen one may soon thaw.
void Replica::plan(const std::set<std::pair<std::string, int>>& added) {
  for (const auto& [name, sparse_dims] : added) {
    // A worker that lacks one learns from `add_model` how the models differ.
    if (keys_.contains(name)) entries_.at(keys_.at(name)).routes[sparse_dims].index = 0;
  }
  std::vector<Planned> members;
  std::vector<Parameter> parameters;
  std::vector<Key> keys;
  for (const Key key : listed_) {
    Entry& entry = entries_.at(key);
    entry.parameter.rows = entry.history.plan();
    entry.parameter.factor_type = entry.factor_type;
    entry.parameter.allow_tf32 = entry.allow_tf32;
    entry.parameter.fits_16_bits = entry.fits_16_bits || is_half(entry.factor_type.value_or(DType::float32));
    for (auto& [sparse_dims, route] : entry.routes) {
      if (!route.index) continue;
      const bool is_second = !keys.empty() && keys.back() == key;
      parameters.push_back(sparse_dims == dense ? entry.parameter : as_rows(entry.parameter, sparse_dims, is_second));
      if (sparse_dims != dense) parameters.back().rows = route.sparse_rows;
      members.push_back({key, sparse_dims, &route});
      keys.push_back(key);
    }
  }
  const std::optional<int> gpu = gpu_of(keys);
  for (std::size_t index = 0; !gpu && index < members.size(); ++index) {
    Entry& entry = entries_.at(members[index].key);
    for (const Part& part : members[index].route->held) {
      if (part.gradient.has_dense)
        parameters[index].fits_16_bits = entry.fits_16_bits = look_16_bit(part.gradient.buffer);
    }
  }
  model_ = std::make_unique<Model>(
      Adapter::add_model(session_, parameters, gpu ? std::optional(Gpu{*gpu}) : std::nullopt, model_.get()));
  planned_bits_ = Adapter::job_of(session_).compression().gradient_bits();
  model_->set_samples(samples_);

  for (const Planned& earlier : std::exchange(planned_, std::move(members))) earlier.route->index.reset();
  Schemes schemes;
  for (std::size_t index = 0; const auto& [key, sparse_dims, route] : planned_) {
    const std::string& scheme = model_->plan()[index].scheme;
    if (sparse_dims == dense) {
      entries_.at(key).goes_by_factors = find_scheme(scheme)->sends_factors;
      schemes[key] = {scheme, entries_.at(key).goes_by_factors};
    }
    route->index = index++;
  }
  follow_plan(schemes);
}

void Replica::follow_compression() {
  const Compression compression = Adapter::job_of(session_).compression().current();
  if (model_ && !compression.of_updates() && compression.bits != planned_bits_) plan({});
}

void Replica::drop_plan() {
  model_.reset();
  for (const Planned& earlier : std::exchange(planned_, {})) earlier.route->index.reset();
}

void Replica::end_step(bool has_result) {
  finish_round();
  for (auto& [key, entry] : entries_) {
    for (auto& [sparse_dims, route] : entry.routes) route.held.clear();
    entry.rows = 0;
    entry.has_gradient = entry.has_dense = false;
  }
  if (entries_.size() > listed_.size()) {
    std::set<Key> needed(listed_.begin(), listed_.end());
    for (const Planned& planned : planned_) needed.insert(planned.key);
    std::erase_if(entries_, [&](const auto& entry) { return !needed.contains(entry.first); });
  }
  report_.reset();
  if (!has_result) means_.clear();
  receive(std::exchange(means_, {}));
}

void Replica::check_weights(bool samples_differ) {
  if (!replica_check_.begin_step(samples_differ)) return;
  const auto [weights, written] = fingerprints();
  const std::string call = fmt::format("the check of the weights in step {}", replica_check_.step());
  const ReplicaCheck::Verdict verdict =
      replica_check_.judge(Adapter::allgather(session_, call, replica_check_.describe(weights, written)));
  if (!verdict.drifted.empty()) copy_from_chief(verdict.drifted);
  if (verdict.warning) warn(*verdict.warning);
}

}  // namespace poseidon

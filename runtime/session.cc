#include <fmt/core.h>
#include <poseidon/session.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "core/device/driver.h"
#include "core/gpu/gpu_device.h"
#include "core/keeper/status_page.h"
#include "core/keeper/stop_signals.h"
#include "core/math/tensor_view.h"
#include "core/transport/wire.h"
#include "runtime/async/store_state.h"
#include "runtime/job/agreement.h"
#include "runtime/job/gpus.h"
#include "runtime/job/probe.h"
#include "runtime/plan/plan_table.h"
#include "runtime/plan/schemes.h"
#include "runtime/session_state.h"
#include "runtime/step/adapter.h"
#include "runtime/sync/model_state.h"

namespace poseidon {

namespace {

void print_on_chief(const Job& job, const std::string& text) {
  if (job.workers().me() != 0) return;
  static_cast<void>(std::fputs(text.c_str(), stdout));
  static_cast<void>(std::fflush(stdout));
}

}  // namespace

Session::State::~State() {
  try {
    if (std::uncaught_exceptions() > 0) job->engine().fail(Liveness::Fault::unexplained, "an exception ended it");
    close();
  } catch (const Error&) {
    return;  // The cause has been printed, and a program that wants it calls `close` itself.
  }
}

void Session::State::close(Job& job) {
  if (WorkerClock* clock = job.clock()) clock->leave();
  job.recorder().close();
}

int Session::State::neighbours_among(int members) const {
  const std::vector<int>& hosts = my_kind().hosts();
  return static_cast<int>(std::count(hosts.begin(), hosts.begin() + members, hosts[my_kind().me()]));
}

Model Session::State::add_model(Device& device, std::vector<Parameter> parameters) {
  if (job->is_asynchronous()) {
    throw Error(
        "this program averages gradients, so 'staleness' must be 0. To train asynchronously, it needs add_store");
  }
  const std::vector<Layer> layers = agree_on_model(*job, *collectives, device, parameters);
  if (!rates) rates = measure_rates(*job, *collectives);
  if (device.is_gpu() && !gpu_rates) gpu_rates = measure_gpu_rates(*job, *collectives, device);
  const CostModel costs(job->placement(), *rates, device.is_gpu() ? gpu_rates : std::nullopt);
  const PlanCache::Plan plan = job->plans().choose(layers, costs, job->config());
  if (plan.is_new) print_on_chief(*job, format_plan(layers, plan.choices, costs));

  std::vector<Bytes> weights;
  for (const Parameter& parameter : parameters) {
    if (parameter.weights.data != nullptr) weights.push_back(bytes_of(parameter.weights));
  }
  if (!weights.empty()) catch_up(*job, device, "the weights");
  collectives->copy_from(0, device, weights, "the chief's weights");
  return Model(
      std::make_unique<Model::State>(job, collectives, device, std::move(parameters), layers, plan.choices, *rates));
}

Store Session::State::add_store(const std::vector<Parameter>& parameters, std::int64_t first_step) {
  if (job->clock() == nullptr) throw Error("add_store needs 'staleness' above 0, and several workers");
  collectives->check([&] {
    if (parameters.empty()) throw Error("a store needs a parameter");
    for (const Parameter& parameter : parameters) check_tensor(parameter.weights, "'" + parameter.name + "'");
  });
  const std::vector<Layer> layers = agree_on_model(*job, *collectives, host_device(), parameters);
  if (!rates) {
    rates = measure_rates(*job, *collectives);  // The transport paces itself by them.
    print_on_chief(*job,
                   fmt::format("Asynchronous training with staleness {}: the servers hold the parameters, and add "
                               "1/{} of each worker's update\n",
                               shared_settings(job->config()).at("staleness"), job->workers().size()));
  }
  return Store(std::make_unique<Store::State>(job, collectives, parameters, layers, first_step));
}

void request_stop() noexcept { own_status_page().stop_is_requested = true; }

int run(const Settings& settings, const std::function<void(Session&)>& work) {
  return run(settings, DefaultServers::as_needed, work);
}

int run(const Settings& settings, DefaultServers servers, const std::function<void(Session&)>& work) {
  std::unique_ptr<Session::State> state;
  try {
    state = std::make_unique<Session::State>(settings);
  } catch (const std::exception& error) {
    log_error(error.what());
    return EXIT_FAILURE;
  }
  Session session(std::move(state));
  Job& job = *session.state_->job;
  try {
    job.join(!work ? RoleHint::to_serve : servers == DefaultServers::half ? RoleHint::half_serve : RoleHint::to_work);
    if (!session.is_server() && !work) {
      throw Error("a server was started on a worker's rank; list the ranks that serve in the setting 'roles'");
    }
    if (!session.is_server()) work(session);
    session.close();
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    if (!job.engine().fail(Liveness::Fault::error, error.what())) log_error(error.what());
    return EXIT_FAILURE;
  }
}

Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}

Session::Session(const Settings& settings) : state_(std::make_unique<State>(settings)) {
  try {
    state_->job->join(RoleHint::to_work);
  } catch (const Error& error) {
    state_->job->engine().fail(Liveness::Fault::error, error.what());
    throw;
  }
}

Session::~Session() = default;

bool Session::is_server() const { return state_->job->is_server(); }
int Session::rank() const { return state_->my_kind().me(); }
int Session::size() const { return state_->my_kind().size(); }
int Session::local_rank() const { return state_->neighbours_among(rank()); }
int Session::local_size() const { return state_->neighbours_among(size()); }
bool Session::is_chief() const { return state_->job->workers().me() == 0; }
int Session::server_count() const { return state_->job->servers().size(); }
bool Session::is_asynchronous() const { return state_->job->is_asynchronous(); }

bool Session::should_stop() const {
  StatusPage& page = own_status_page();
  page.heeds_stop = true;
  const bool stops = size() == 1 ? page.stop_is_requested.load() : state_->job->has_agreed_to_stop();
  if (stops) page.has_seen_stop = true;
  return stops;
}

int Session::take_gpu() {
  if (is_server()) throw Error("take_gpu() is for workers, and this rank is a server");
  GpuDevice& gpu = state_->job->gpu(local_rank() % cuda_module().count_gpus());
  gpu.driver().make_current();
  return gpu.index();
}

Model Session::add_model(std::vector<Parameter> parameters) {
  return state_->add_model(host_device(), std::move(parameters));
}

Model Session::add_model(std::vector<Parameter> parameters, const Gpu& gpu) {
  Job& job = *state_->job;
  GpuDevice& device = open_gpus(job, *state_->collectives, gpu);
  return job.guarded([&] {
    if (!std::exchange(state_->has_joined_gpus, true)) join_gpus(job, *state_->collectives, device);
    return state_->add_model(device, std::move(parameters));
  });
}

Store Session::add_store(const std::vector<Parameter>& parameters, std::int64_t first_step) {
  return state_->add_store(parameters, first_step);
}

void Session::allreduce(const Tensor& values, Reduction reduction) {
  state_->collectives->allreduce(values, reduction);
}
void Session::broadcast(const Tensor& values, int root) { state_->collectives->broadcast(values, root); }
void Session::allgather(const ConstTensor& mine, const Tensor& all) {
  const Clock::time_point now = Clock::now();
  state_->collectives->allgather(mine, all);
  state_->job->timeline().add(
      {.kind = Span::Kind::allgather, .begin = now, .end = now, .sent_bytes = mine.size_bytes()});
}
void Session::barrier() { state_->collectives->barrier(); }
void Session::require_equal(const std::string& subject, const NamedValues& mine) {
  require_equal_values(*state_->job, *state_->collectives, subject, mine);
}
void Session::close() { state_->close(); }

std::vector<ByteString> Adapter::allgather(Session& session, const std::string& call, ConstBytes mine) {
  return session.state_->collectives->allgather_bytes(call, mine);
}

std::vector<std::uint64_t> Adapter::checksums(Session& session, const Gpu& gpu,
                                              const std::vector<ConstTensor>& tensors) {
  Job& job = *session.state_->job;
  return job.guarded([&] { return checksums_on(job, job.gpu(gpu.index), gpu.stream, tensors); });
}

std::optional<std::int64_t> Adapter::claim_step(Session& session, std::uint32_t counter,
                                                std::optional<std::int64_t> limit) {
  WorkerClock* const clock = session.state_->job->clock();
  if (clock == nullptr) throw Error("only an asynchronous job hands out its steps");
  return clock->claim(~std::uint64_t{counter}, limit);  // The stores name theirs by their channels.
}

void Adapter::fail(Session& session, const std::string& cause) {
  session.state_->job->engine().fail(Liveness::Fault::error, cause);
}

void Adapter::set_interrupt_check(Session& session, std::function<bool()> is_interrupted) {
  session.state_->job->engine().set_interrupt_check(std::move(is_interrupted));
}

void Adapter::intercept_stop_signal(int signal) { poseidon::intercept_stop_signal(signal); }
void Adapter::share_mpi() { share_mpi_with_program(); }

bool Adapter::is_traced(const Session& session) { return !session.state_->job->config().trace.empty(); }

bool Adapter::forces_factors(const Session& session) {
  const SchemeType* const scheme = find_scheme(session.state_->job->config().scheme);
  return scheme != nullptr && scheme->sends_factors;
}

std::string Adapter::worker_name(const Session& session, int worker) {
  return session.state_->job->worker_name(worker);
}

}  // namespace poseidon

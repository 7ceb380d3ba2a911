#include <poseidon/session.h>

#include <algorithm>
#include <cstdlib>
#include <exception>

#include "core/device/driver.h"
#include "core/gpu/gpu_device.h"
#include "core/keeper/status_page.h"
#include "core/keeper/stop_signals.h"
#include "core/math/tensor_view.h"
#include "core/transport/wire.h"
#include "runtime/job/agreement.h"
#include "runtime/job/session_state.h"
#include "runtime/plan/schemes.h"
#include "runtime/step/adapter.h"

namespace poseidon {
namespace {

const Communicator& my_kind(const Job& job) { return job.is_server() ? job.servers() : job.workers(); }

/// How many of the first `members` are on this rank's host.
int neighbours_among(const Communicator& ranks, int members) {
  const std::vector<int>& hosts = ranks.hosts();
  return static_cast<int>(std::count(hosts.begin(), hosts.begin() + members, hosts[ranks.me()]));
}

}  // namespace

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

/// It delegates, so that the destructor runs if this body throws.
Session::Session(const Settings& settings) : Session(std::make_unique<State>(settings)) {
  try {
    state_->job->join(RoleHint::to_work);
  } catch (const Error& error) {
    state_->job->engine().fail(Liveness::Fault::error, error.what());
    throw;
  }
}

Session::~Session() {
  try {
    if (std::uncaught_exceptions() > 0)
      state_->job->engine().fail(Liveness::Fault::unexplained, "an exception ended it");
    close();
  } catch (const Error&) {
    return;  // The cause has been printed, and a program that wants it calls `close` itself.
  }
}

bool Session::is_server() const { return state_->job->is_server(); }
int Session::rank() const { return my_kind(*state_->job).me(); }
int Session::size() const { return my_kind(*state_->job).size(); }
int Session::local_rank() const { return neighbours_among(my_kind(*state_->job), rank()); }
int Session::local_size() const { return neighbours_among(my_kind(*state_->job), size()); }
bool Session::is_chief() const { return state_->job->is_chief(); }
int Session::server_count() const { return state_->job->servers().size(); }
bool Session::is_asynchronous() const { return state_->job->is_asynchronous(); }
bool Session::compresses() const { return state_->job->compression().is_on(); }
std::string Session::compression() const { return state_->job->compression().current().describe(); }
bool Session::exchanges_updates() const { return state_->job->compression().current().of_updates(); }
bool Session::review_compression(bool can_exchange_updates) {
  return state_->job->compression().end_step(can_exchange_updates);
}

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

void Session::allreduce(const Tensor& values, Reduction reduction) {
  state_->job->collectives().allreduce(values, reduction);
}
void Session::broadcast(const Tensor& values, int root) { state_->job->collectives().broadcast(values, root); }
void Session::allgather(const ConstTensor& mine, const Tensor& all) {
  const Clock::time_point now = Clock::now();
  state_->job->collectives().allgather(mine, all);
  state_->job->timeline().add(
      {.kind = Span::Kind::allgather, .begin = now, .end = now, .sent_bytes = mine.size_bytes()});
}
void Session::barrier() { state_->job->collectives().barrier(); }
void Session::require_equal(const std::string& subject, const NamedValues& mine) {
  require_equal_values(*state_->job, subject, mine);
}
void Session::close() { state_->job->close(); }

Job& Adapter::job_of(const Session& session) { return *session.state_->job; }

std::shared_ptr<Job> Adapter::share_job(const Session& session) { return session.state_->job; }

Model Adapter::add_model(Session& session, std::vector<Parameter> parameters, const std::optional<Gpu>& gpu,
                         const Model* earlier) {
  job_of(session).compression().expect_reviews();
  return session.state_->add_model(std::move(parameters), gpu, earlier);
}

std::vector<ByteString> Adapter::allgather(Session& session, const std::string& call, ConstBytes mine) {
  return job_of(session).collectives().allgather_bytes(call, mine);
}

void Adapter::open_gpus(Session& session, const Gpu& gpu) {
  Device& device = job_of(session).open_gpus(gpu);
  job_of(session).guarded([&] { session.state_->measure_gpus(device); });
}

void Adapter::when_gpu_is_full(EmptyCache empty_cache) { cuda_module().when_out_of_memory(empty_cache); }

std::vector<std::uint64_t> Adapter::checksums(Session& session, const Gpu& gpu,
                                              const std::vector<ConstTensor>& tensors) {
  Job& job = job_of(session);
  return job.guarded([&] {
    Device& device = job.gpu(gpu.index);
    std::vector<ConstBytes> runs;
    for (const ConstTensor& tensor : tensors) {
      device.check_holds(tensor, "a tensor to compare");
      runs.push_back(bytes_of(tensor));
    }
    Buffer pinned(device.pinned_memory());
    auto* checksums = pinned.resize_for<std::uint64_t>(runs.size());
    device.follow(gpu.stream);
    device.checksum(runs, checksums);
    job.catch_up(device, "a checksum");
    return std::vector(checksums, checksums + runs.size());
  });
}

std::optional<std::int64_t> Adapter::claim_step(Session& session, std::uint32_t counter,
                                                std::optional<std::int64_t> limit) {
  WorkerClock* const clock = job_of(session).clock();
  if (clock == nullptr) throw Error("only an asynchronous job hands out its steps");
  return clock->claim(~std::uint64_t{counter}, limit);  // The stores name theirs by their channels.
}

void Adapter::fail(Session& session, const std::string& cause) {
  job_of(session).engine().fail(Liveness::Fault::error, cause);
}

void Adapter::set_interrupt_check(Session& session, std::function<bool()> is_interrupted) {
  job_of(session).engine().set_interrupt_check(std::move(is_interrupted));
}

void Adapter::intercept_stop_signal(int signal) { poseidon::intercept_stop_signal(signal); }
void Adapter::allow_late_finish(Session& session) { job_of(session).engine().allow_late_finish(); }

std::int64_t Adapter::declare_resumable() {
  StatusPage& page = own_status_page();
  page.resumes = true;
  return std::exchange(page.saved_earlier, {}).step;
}
void Adapter::note_saved(std::int64_t step) { own_status_page().note_saved({step}); }
bool Adapter::stop_can_wait() {
  // A worker may hear of it from the others first.
  const StatusPage& page = own_status_page();
  return page.stop_can_wait || (page.has_keeper && !page.stop_is_requested);
}
void Adapter::forbid_resize(const std::string& cause) { own_status_page().forbid_resize(cause); }

void Adapter::share_mpi() { share_mpi_with_program(); }

bool Adapter::is_traced(const Session& session) { return !job_of(session).config().trace.empty(); }

bool Adapter::forces_factors(const Session& session) {
  const SchemeType* const scheme = find_scheme(job_of(session).config().scheme);
  return scheme != nullptr && scheme->sends_factors;
}

std::string Adapter::worker_name(const Session& session, int worker) { return job_of(session).worker_name(worker); }

}  // namespace poseidon

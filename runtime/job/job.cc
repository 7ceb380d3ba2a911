#include "runtime/job/job.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "core/base/hostname.h"
#include "core/base/serialize.h"
#include "core/gpu/gpu_device.h"
#include "core/keeper/status_page.h"

namespace poseidon {
namespace {

/// What the launcher that started this process says of the job.
struct Launch {
  std::string variable;
  std::string size;
};

std::optional<Launch> find_launch(const Environment& environment) {
  // The innermost launcher comes first: mpirun's ranks inherit Slurm's variables, which are wrong for them.
  const auto id = environment.find("TORCHELASTIC_RUN_ID");
  const auto own_id = environment.find(own_run_id_variable);
  const bool is_torchruns = id != environment.end() && (own_id == environment.end() || own_id->second != id->second);
  if (const auto size = environment.find("WORLD_SIZE"); size != environment.end() && is_torchruns) {
    return Launch{"WORLD_SIZE, from torchrun", size->second};
  }
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"}) {
    const auto found = environment.find(variable);
    if (found != environment.end() && !found->second.empty()) return Launch{variable, found->second};
  }
  return std::nullopt;
}

/// What a rank tells the others when it joins.
struct Handshake {
  std::string host;
  RoleHint hint = RoleHint::to_work;
  Settings settings;

  [[nodiscard]] bool follows() const { return hint == RoleHint::to_serve; }
  static auto fields(auto& self) { return std::tie(self.host, self.hint, self.settings); }
};

constexpr std::string_view version_key = "Poseidon's version";

/// Whether a rank that follows takes this setting from the others. It must itself know which ranks serve.
bool is_followed(std::string_view key) {
  return key != version_key && key != "worker_nodes" && key != "server_nodes" && key != "servers" && key != "roles";
}

void compare_settings(std::vector<Handshake>& handshakes, std::size_t leader, std::size_t rank) {
  Handshake& other = handshakes[rank];
  for (const auto& [key, value] : handshakes[leader].settings) {
    if (other.settings[key] == value || (other.follows() && is_followed(key))) continue;
    throw Error(fmt::format("the ranks differ in '{}': rank {} on {} has '{}', and rank {} on {} has '{}'", key, leader,
                            handshakes[leader].host, value, rank, other.host, other.settings[key]));
  }
}

}  // namespace

Job::Job(const Settings& settings) : engine_(connect(settings)) {
  engine_.before_mpi_ends([this] { close(); });
}

Job::~Job() {
  if (gpu_) gpu_->thread().stop();  // It notifies the engine.
}

void Job::close() {
  saves_.finish();
  if (clock_) clock_->leave();
  recorder_.close();
}

void Job::print_on_chief(const std::string& text) const {
  if (!is_chief()) return;
  static_cast<void>(std::fputs(text.c_str(), stdout));
  static_cast<void>(std::fflush(stdout));
}

std::unique_ptr<Wire> Job::connect(const Settings& settings) {
  const Environment environment = process_environment();
  try {
    config_ = load_config(settings, environment);
  } catch (const Error& error) {
    config_error_ = error;  // Kept until the ranks can agree on who prints it.
  }
  if (!config_.distributed) return make_solo_wire();
  const SessionState before = own_status_page().state.exchange(SessionState::opening);
  const std::optional<Launch> launch = find_launch(environment);
  const bool launched = launch ? launch->size != "1" : environment.contains("PMIX_RANK");
  if (!launched && !mpi_is_initialized()) return make_solo_wire();

  if (before == SessionState::closed && !mpi_is_initialized()) {
    throw Error(
        "an earlier process of this rank has trained in this job, and MPI lets a rank join only once. Give each "
        "training a psd_run of its own");
  }
  if (launch && launch->variable == "SLURM_STEP_NUM_TASKS" && launched && !environment.contains("PMIX_RANK")) {
    throw Error(
        fmt::format("srun has started {} tasks that cannot find each other. Use `srun --mpi=pmix`, or psd_run "
                    "without srun, or set distributed=false to train each copy alone",
                    launch->size));
  }
  std::unique_ptr<Wire> wire = make_mpi_wire(config_.stall_timeout_s);
  if (launch && launch->size != std::to_string(wire->size())) {
    if (wire->size() == 1) wire->close();
    throw Error(fmt::format(
        "the launcher started {} ranks ({}), but MPI sees {}. Start the job with psd_run, or the mpirun of the "
        "Open MPI that Poseidon was built with, or set distributed=false to train each copy alone",
        launch->size, launch->variable, wire->size()));
  }
  return wire;
}

std::vector<ByteString> Job::allgather_world(std::uint64_t round, ByteString mine) {
  Transport& transport = engine_.transport();
  // Once, every rank talks to every other. A pair that cannot connect then shows at the start, and the keeper gets all
  // connections.
  Branch all_others;
  for (int rank = 0; rank < transport.size(); ++rank) {
    if (rank != transport.rank()) all_others.upper.push_back(rank);
  }
  std::vector<ByteString> payloads(transport.size());
  engine_.run(
      transport.roll_calls().call({join_channel, round}, all_others, transport.rank(), std::move(mine), payloads),
      {join_channel, [] { return "the start of the job"; }});
  return payloads;
}

void Job::join(RoleHint hint) {
  if (config_error_) throw Error(*config_error_);
  engine_.set_timeouts(config_.timeout_s, config_.stall_timeout_s);
  if (!config_.distributed) {
    Config alone;  // The other settings describe a cluster, and this process is in none.
    alone.trace = config_.trace;
    config_ = alone;
  }

  Handshake mine{own_hostname(), hint, shared_settings(config_)};
  mine.settings.emplace(version_key, POSEIDON_VERSION);
  std::vector<Handshake> handshakes;
  for (const ByteString& each : allgather_world(0, serialize(mine))) handshakes.push_back(deserialize<Handshake>(each));
  const std::size_t leader = std::ranges::min_element(handshakes, {}, &Handshake::follows) - handshakes.begin();
  std::vector<std::string> hosts;
  std::vector<RoleHint> hints;
  for (std::size_t rank = 0; rank < handshakes.size(); ++rank) {
    compare_settings(handshakes, leader, rank);
    hosts.push_back(handshakes[rank].host);
    hints.push_back(handshakes[rank].hint);
  }
  if (mine.follows()) take_settings(handshakes[leader].settings);
  take_roles(hosts, hints);
  recorder_.open();
  allgather_world(1, {});  // No worker may send a request before the servers listen.
  SessionState opening = SessionState::opening;
  own_status_page().state.compare_exchange_strong(opening, SessionState::open);
}

void Job::take_settings(const Settings& settings) {
  Settings merged = config_.given;
  for (const auto& [key, value] : settings) {
    if (is_followed(key)) merged[key] = value;
  }
  config_ = load_config(merged, {});
  engine_.set_timeouts(config_.timeout_s, config_.stall_timeout_s);
}

void Job::take_roles(const std::vector<std::string>& hosts, const std::vector<RoleHint>& hints) {
  const std::vector<Role> roles = assign_roles(config_, hosts, hints);
  std::map<std::string, int> numbers;
  std::vector<int> host_numbers;
  std::vector<int> worker_ranks;
  std::vector<int> server_ranks;
  std::vector<std::string> names;
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
    host_numbers.push_back(numbers.try_emplace(hosts[rank], static_cast<int>(numbers.size())).first->second);
    const bool works = roles[rank] == Role::worker;
    std::vector<int>& ranks = works ? worker_ranks : server_ranks;
    names.push_back(fmt::format("{} {} on {}", works ? "worker" : "server", ranks.size(), hosts[rank]));
    ranks.push_back(static_cast<int>(rank));
  }
  host_names_ = hosts;
  Transport& transport = engine_.transport();
  workers_ = std::make_unique<Communicator>(transport, std::move(worker_ranks), host_numbers);
  servers_ = std::make_unique<Communicator>(transport, std::move(server_ranks), host_numbers);
  engine_.set_ranks(std::move(names), host_numbers);
  engine_.locked([&] {
    for (int rank = 0; rank < transport.size(); ++rank) {
      if (host_numbers[rank] == host_numbers[transport.rank()]) transport.set_local(rank);
    }
    for (const SchemeType* scheme : all_schemes()) {
      if (is_server() && scheme->uses_servers()) scheme->serve(*workers_, config_);
    }
    if (!is_server() && is_asynchronous()) clock_ = std::make_unique<WorkerClock>(*this);
  });
}

}  // namespace poseidon

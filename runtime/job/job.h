// This rank's place in a job: its settings, its engine, and who the workers and the servers are.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "core/device/driver_error.h"
#include "core/scheme/shard_shares.h"
#include "core/settings/config.h"
#include "core/settings/roles.h"
#include "core/transport/communicator.h"
#include "runtime/checkpoint/background_saves.h"
#include "runtime/job/carried.h"
#include "runtime/job/collectives.h"
#include "runtime/job/compression_control.h"
#include "runtime/job/recorder.h"
#include "runtime/job/worker_clock.h"
#include "runtime/plan/plan_cache.h"
#include "runtime/progress/engine.h"

namespace poseidon {

class GpuDevice;

class Job {
 public:
  /// Reads the settings and connects to the other ranks. It throws only where the ranks cannot reach each other.
  explicit Job(const Settings& settings);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Compares the ranks' settings and gives each its role. Any other fault in the settings is thrown here.
  /// A rank that can only serve *follows*: it takes the settings of the first rank that does not.
  void join(RoleHint hint);
  /// As `Session::close`.
  void close();

  [[nodiscard]] const Config& config() const { return config_; }
  Engine& engine() { return engine_; }
  [[nodiscard]] const Communicator& workers() const { return *workers_; }
  [[nodiscard]] const Communicator& servers() const { return *servers_; }
  [[nodiscard]] bool is_server() const { return servers_ && servers_->me() >= 0; }
  [[nodiscard]] bool is_chief() const { return workers_->me() == 0; }
  [[nodiscard]] const std::string& worker_name(int worker) const { return engine_.name(workers_->peer(worker)); }
  [[nodiscard]] const std::string& host_name(int worker) const { return host_names_[workers_->peer(worker)]; }
  [[nodiscard]] Placement placement() const { return {workers_->hosts(), servers_->hosts(), workers_->site_numbers()}; }
  /// As `Communicator::set_sites`, while the engine is locked.
  void set_sites(std::vector<int> numbers) { workers_->set_sites(std::move(numbers)); }
  [[nodiscard]] SchemeContext context_on(Device& device) const { return {*workers_, *servers_, config_, device}; }
  [[nodiscard]] bool is_asynchronous() const { return config_.staleness != 0 && workers_->size() > 1; }
  /// Null but on a worker of an asynchronous job.
  WorkerClock* clock() { return clock_.get(); }
  Collectives& collectives() { return collectives_; }
  PlanCache& plans() { return plans_; }
  /// The first call is a collective, which measures the cluster in a fraction of a second. All get the same figures.
  const Rates& rates();
  [[nodiscard]] bool has_rates() const { return rates_.has_value(); }
  CompressionControl& compression() { return compression_; }
  Carried& carried() { return carried_; }
  BackgroundSaves& saves() { return saves_; }
  Recorder& recorder() { return recorder_; }
  Timeline& timeline() { return engine_.transport().timeline(); }
  void print_on_chief(const std::string& text) const;

  /// For the call in which every worker learns that one has been asked to stop.
  void agree_to_stop() { has_agreed_to_stop_ = true; }
  [[nodiscard]] bool has_agreed_to_stop() const { return has_agreed_to_stop_; }

  /// This worker's one GPU, which the first call opens. It involves no other rank.
  GpuDevice& gpu(int index);
  /// A collective. The device's work then follows `given.stream`. The first call connects the workers' GPUs.
  Device& open_gpus(const Gpu& given);
  /// Waits until the device has done the work so far. `what` names that in an error.
  void catch_up(Device& device, const std::string& what) { wait_for_gpu(device.caught_up(), what); }
  /// Runs a task that involves no other rank.
  void wait_for_gpu(Task task, const std::string& what);
  /// Waits for the results of what the caller has asked of the device's arithmetic.
  void finish_arithmetic(Device& device);

  /// Returns what `call` does. A fault of the GPU leaves half a step behind, so it fails the job.
  template <class Call>
  auto guarded(Call call) {
    try {
      return call();
    } catch (const DriverError& error) {
      engine_.fail(Liveness::Fault::error, error.what());
      throw JobFailed(error.what());
    }
  }

  /// Workers get the same channels, since they add the same models in the same order.
  Channel new_channel() { return next_channel_++; }

 private:
  std::unique_ptr<Wire> connect(const Settings& settings);
  std::vector<ByteString> allgather_world(std::uint64_t round, ByteString mine);
  void take_settings(const Settings& settings);
  void take_roles(const std::vector<std::string>& hosts, const std::vector<RoleHint>& hints);
  /// Over NCCL, unless two workers share a GPU.
  void connect_gpus();

  Config config_;
  std::optional<Error> config_error_;
  std::vector<std::string> host_names_;  ///< By rank.
  std::unique_ptr<Communicator> workers_;
  std::unique_ptr<Communicator> servers_;
  Channel next_channel_ = first_model_channel;
  std::unique_ptr<WorkerClock> clock_;
  Collectives collectives_{*this};
  PlanCache plans_;
  std::optional<Rates> rates_;
  CompressionControl compression_{*this};
  Carried carried_;
  BackgroundSaves saves_;
  Recorder recorder_{*this};
  std::atomic<bool> has_agreed_to_stop_ = false;
  bool has_connected_gpus_ = false;
  std::mutex gpu_mutex_;
  std::unique_ptr<GpuDevice> gpu_;  ///< It outlives the tasks, which hold its memory.
  Engine engine_;
};

}  // namespace poseidon

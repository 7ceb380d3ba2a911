// The steps in which the workers bring their GPUs into a job.
#include <fmt/core.h>

#include <cstdlib>
#include <map>

#include "core/base/log.h"
#include "core/gpu/gpu_device.h"
#include "core/keeper/status_page.h"
#include "runtime/job/job.h"

namespace poseidon {
namespace {

/// NCCL refuses two workers for which this is the same.
std::string nccl_identity(const Job& job, Driver& driver) {
  const char* given = std::getenv("NCCL_HOSTID");
  const std::string host = std::to_string(job.workers().hosts()[job.workers().me()]);
  return fmt::format("{} {}", driver.bus_id(), given != nullptr ? std::string("given ") + given : host);
}

/// The first two workers that share a GPU.
std::optional<std::pair<int, int>> find_sharers(const std::vector<std::string>& identities) {
  std::map<std::string_view, int> owners;
  for (int worker = 0; worker < std::ssize(identities); ++worker) {
    const auto [owner, is_new] = owners.try_emplace(identities[worker], worker);
    if (!is_new) return std::pair(owner->second, worker);
  }
  return std::nullopt;
}

}  // namespace

GpuDevice& Job::gpu(int index) {
  const std::lock_guard lock(gpu_mutex_);
  if (!gpu_) {
    gpu_ = std::make_unique<GpuDevice>(
        index, [this] { engine_.notify(); }, config_.timeout_s);
    engine_.locked([&] { engine_.transport().attach(gpu_->thread()); });
  }
  if (gpu_->index() == index) return *gpu_;
  throw Error(fmt::format(
      "a worker uses one GPU, and this one has GPU {}, so it cannot take GPU {} too. Start a worker for each",
      gpu_->index(), index));
}

Device& Job::open_gpus(const Gpu& given) {
  collectives_.check([&] { gpu(given.index).follow(given.stream); });
  collectives_.allgather_bytes("add_model() on a GPU");
  if (!std::exchange(has_connected_gpus_, true) && workers_->size() > 1) guarded([&] { connect_gpus(); });
  return *gpu_;
}

void Job::finish_arithmetic(Device& device) {
  if (!device.is_gpu()) return;
  // A script may still save its model.
  if (!engine_.runs_tasks()) return device.arithmetic().finish_alone(config_.timeout_s);
  wait_for_gpu(device.arithmetic().finish(), "the arithmetic of compression");
}

void Job::wait_for_gpu(Task task, const std::string& what) {
  const auto waited = own_status_page().waited();
  engine_.run(std::move(task), {turn_channel, [&] { return what; }});
  compression_.excuse_waits_since(waited);
}

void Job::connect_gpus() {
  const std::string call = "the start of NCCL (which NCCL_SOCKET_IFNAME steers, and NCCL_DEBUG=INFO shows)";
  if (const auto sharers = find_sharers(collectives_.allgather_values(call, nccl_identity(*this, gpu_->driver())))) {
    if (!is_chief()) return;
    return log_line(
        fmt::format("warning: {} and {} share a GPU, which NCCL refuses, so all traffic goes through host memory. If "
                    "there are GPUs enough, give each worker that of its local rank",
                    worker_name(sharers->first), worker_name(sharers->second)));
  }
  engine_.locked([&] { gpu_->add_nccl_group(workers()); });
  const std::vector<ByteString> ids =
      collectives_.allgather_bytes(call, is_chief() ? gpu_->driver().new_nccl_id() : ByteString());
  collectives_.run(gpu_->nccl_group()->connect(ids.front()), call);
}

}  // namespace poseidon

#include "runtime/job/gpus.h"

#include <fmt/core.h>

#include <cstdlib>
#include <map>

#include "core/base/log.h"
#include "core/gpu/gpu_device.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

/// NCCL refuses two workers for which this is the same.
std::string nccl_identity(const Job& job, Driver& driver) {
  const char* given = std::getenv("NCCL_HOSTID");
  const std::string host = std::to_string(job.workers().hosts()[job.workers().me()]);
  return fmt::format("{} {}", driver.bus_id(), given != nullptr ? std::string("given ") + given : host);
}

/// The first two workers that share a GPU.
std::optional<std::pair<int, int>> find_sharers(const std::vector<ByteString>& identities) {
  std::map<std::string_view, int> owners;
  for (int worker = 0; worker < std::ssize(identities); ++worker) {
    const auto [owner, is_new] = owners.try_emplace(text_of(identities[worker]), worker);
    if (!is_new) return std::pair(owner->second, worker);
  }
  return std::nullopt;
}

}  // namespace

GpuDevice& open_gpus(Job& job, Collectives& collectives, const Gpu& gpu) {
  collectives.check([&] { job.gpu(gpu.index).follow(gpu.stream); });
  collectives.allgather_bytes("add_model() on a GPU", {});
  return job.gpu(gpu.index);
}

void join_gpus(Job& job, Collectives& collectives, GpuDevice& gpu) {
  if (job.workers().size() == 1) return;
  const std::string call = "the start of NCCL (which NCCL_SOCKET_IFNAME steers, and NCCL_DEBUG=INFO shows)";
  const bool is_chief = job.workers().me() == 0;
  if (const auto sharers =
          find_sharers(collectives.allgather_bytes(call, bytes_of(nccl_identity(job, gpu.driver()))))) {
    if (!is_chief) return;
    return log_line(
        fmt::format("warning: {} and {} share a GPU, which NCCL refuses, so all traffic goes through host memory. If "
                    "there are GPUs enough, give each worker that of its local rank",
                    job.worker_name(sharers->first), job.worker_name(sharers->second)));
  }
  NcclGroup* nccl_group = nullptr;
  job.engine().locked([&] { nccl_group = &gpu.add_nccl_group(job.workers()); });
  const std::vector<ByteString> ids =
      collectives.allgather_bytes(call, is_chief ? gpu.driver().new_nccl_id() : ByteString());
  collectives.run(nccl_group->connect(ids.front()), call);
}

void catch_up(Job& job, Device& device, const std::string& what) {
  job.engine().run(device.caught_up(), {turn_channel, [&] { return what; }});
}

std::vector<std::uint64_t> checksums_on(Job& job, Device& device, Stream stream,
                                        const std::vector<ConstTensor>& tensors) {
  std::vector<ConstBytes> runs;
  for (const ConstTensor& tensor : tensors) {
    device.check_holds(tensor, "a tensor to compare");
    runs.push_back(bytes_of(tensor));
  }
  Buffer pinned(device.pinned_memory());
  auto* checksums = pinned.resize_for<std::uint64_t>(runs.size());
  device.follow(stream);
  device.checksum(runs, checksums);
  catch_up(job, device, "a checksum");
  return {checksums, checksums + runs.size()};
}

}  // namespace poseidon

// The order of NCCL's calls, with two workers in this process, on doubles of the GPUs and of the network.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

#include "core/gpu/gpu_device.h"
#include "core/scheme/cost.h"
#include "tests/gpu/program.h"
#include "tests/unit/simulated_network.h"

namespace poseidon::test {
namespace {

class TwoGpus : public testing::Test {
 public:
  struct Worker {
    Worker(Transport& transport, int index)
        : workers(transport, {0, 1}, {0, 1}), gpu(index, ignore, 600), nccl_group(gpu.add_nccl_group(workers)) {
      transport.attach(gpu.thread());
      nccl_group.fit_link(125e6, gpu_call_bytes_for(125e6));
    }
    static void ignore() {}

    Communicator workers;
    GpuDevice gpu;
    NcclGroup& nccl_group;
    std::vector<Priority> finished;
  };

  void SetUp() override {
    if (!gpu_is_double()) GTEST_SKIP() << "the build has no CUDA";
    for (int rank = 0; rank < 2; ++rank) members.emplace_back(network[rank], rank);
    const ByteString id = members[0].gpu.driver().new_nccl_id();
    for (int rank = 0; rank < 2; ++rank) network[rank].executor().spawn(members[rank].nccl_group.connect(id));
    run_tasks();
  }

  void run_tasks() {
    while (!network.run_until([&] { return network[0].executor().idle() && network[1].executor().idle(); }, 20)) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  static Task exchange(Worker& worker, Priority priority, std::int64_t count) {
    Buffer memory(worker.gpu.memory());
    const Tensor values(memory.resize_for<float>(count), {count});
    co_await worker.gpu.caught_up();
    const Round round{{first_model_channel + priority}, priority, {1, 1}, 2};
    std::uint64_t bytes_sent = 0;
    Task mean = worker.nccl_group.allreduce(round, values, bytes_sent);
    co_await mean;
    worker.finished.push_back(priority);
  }

  void start(int rank, Priority priority, std::int64_t count) {
    network[rank].executor().spawn(exchange(members[rank], priority, count));
  }

  SimulatedNetwork network{2, 1};
  std::deque<Worker> members;
};

TEST_F(TwoGpus, AnUrgentLayerOvertakesOneThatHasStarted) {
  const std::int64_t six_slices = 6 << 20;
  start(0, 5, six_slices);
  start(0, 1, 1000);
  // The chief has given the first turns before the other worker has anything, and that one starts in another order.
  for (Transport& chief = network[0]; chief.completion_queue()->awaited() != "NCCL";) chief.poll();
  start(1, 1, 1000);
  start(1, 5, six_slices);
  run_tasks();
  for (const Worker& worker : members) EXPECT_THAT(worker.finished, testing::ElementsAre(1, 5));
}

}  // namespace
}  // namespace poseidon::test

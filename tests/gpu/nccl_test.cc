// NCCL between two processes. They claim to be on different hosts, so that one GPU will do for both.
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>

#include "tests/gpu/on_gpu.h"

namespace poseidon::test {
namespace {

class GpuNccl : public OnGpu {
 public:
  void TearDown() override {
    if (peer_ >= 0) {
      // An abort could cut off what the other rank still needs.
      shutdown(peer_, SHUT_WR);
      char nothing = 0;
      EXPECT_EQ(read(peer_, &nothing, 1), 0);
    }
    nccl.reset();
    OnGpu::TearDown();
  }

  /// Runs the current test again in two new processes. There it returns true, once the rank has begun to connect.
  bool is_one_of_two_ranks(bool on_one_host = false) {
    const char* const role = std::getenv(role_variable);
    if (role == nullptr) {
      run_ranks(on_one_host);
      return false;
    }
    char* rest = nullptr;
    rank = static_cast<int>(std::strtol(role, &rest, 10));
    peer_ = std::atoi(rest);
    ByteString id = driver->new_nccl_id();
    const ssize_t moved = rank == 0 ? ::write(peer_, id.data(), id.size()) : read(peer_, id.data(), id.size());
    if (moved != std::ssize(id)) throw Error("the id did not get through");
    nccl = driver->connect(id, rank, 2);
    return true;
  }

  void connect_alone() {
    nccl = driver->connect(driver->new_nccl_id(), 0, 1);
    wait_for_call();
  }

  void wait_for_call() {
    wait_until([&] { return nccl->is_ready(); });
  }

  void wait_for_traffic() {
    wait_for_call();
    wait_until(
        [&, event = driver->record_event(Queue::traffic)] { return nccl->is_ready() && driver->has_passed(event); });
  }

  Tensor put_for_traffic(const Values& values) {
    Tensor device = put(values);
    finish(Queue::work);
    return device;
  }

  /// Whole numbers, which differ from rank to rank and add up exactly.
  static std::vector<double> ramp(std::int64_t count, double step) {
    std::vector<double> values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<double>(i + 1) * step;
    return values;
  }

  std::unique_ptr<Nccl> nccl;
  int rank = 0;

 private:
  static constexpr const char* role_variable = "DRIVER_TEST_RANK_AND_SOCKET";

  void run_ranks(bool on_one_host) {
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    std::string program = "/proc/self/exe";
    std::string filter = std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name();
    std::string brief = "--gtest_brief=1";
    char* const arguments[] = {program.data(), filter.data(), brief.data(), nullptr};
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
    set_variable("NCCL_SOCKET_IFNAME", "lo");
    set_variable("NCCL_NET", "Socket");
    std::array<pid_t, 2> children{};
    for (int child = 0; child < 2; ++child) {
      set_variable("NCCL_HOSTID", "host" + std::to_string(on_one_host ? 0 : child));
      set_variable(role_variable, std::to_string(child) + " " + std::to_string(ends[child]));
      fcntl(ends[child], F_SETFD, 0);  // It alone holds this end, so the other rank notices if it dies.
      ASSERT_EQ(posix_spawn(&children[child], program.c_str(), nullptr, nullptr, arguments, environ), 0);
      close(ends[child]);
    }
    for (const pid_t child : children) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
  }

  int peer_ = -1;
};

using DoubleNccl = OnDoubles<GpuNccl>;

TEST_F(GpuNccl, EveryCallOnTwoRanks) {
  if (!is_one_of_two_ranks()) return;
  wait_for_call();
  constexpr std::int64_t share = 5003;
  const std::vector<double> mine = ramp(2 * share, rank + 1);
  const std::vector<double> sums = ramp(2 * share, 3);
  for (const DType dtype : {DType::float32, DType::float64}) {
    const Tensor whole = put_for_traffic({dtype, {2 * share}, mine});
    nccl->allreduce(whole);
    wait_for_traffic();
    EXPECT_EQ(get(whole).doubles(), sums);

    const Tensor shared = put_for_traffic({dtype, {2 * share}, mine});
    nccl->reduce_scatter(shared);
    wait_for_traffic();
    EXPECT_TRUE(
        std::equal(&sums[rank * share], &sums[rank * share] + share, get(shared).doubles().data() + rank * share));
    nccl->allgather(bytes_of(shared));
    wait_for_traffic();
    EXPECT_EQ(get(shared).doubles(), sums);
  }
  for (const auto& [first, second] : {std::pair{3, 1000}, {0, 7}, {7, 0}, {0, 0}}) {
    const Tensor values = put_for_traffic({DType::float32, {2 * share}, mine});
    const Bytes parts[] = {bytes_of(values).first(first * sizeof(float)),
                           bytes_of(values).last(second * sizeof(float))};
    nccl->broadcast_each(parts);
    wait_for_traffic();
    std::vector<double> expected = mine;
    std::copy_n(ramp(2 * share, 1).begin(), first, expected.begin());
    std::copy_n(ramp(2 * share, 2).rbegin(), second, expected.rbegin());
    EXPECT_EQ(get(values).doubles(), expected) << first << " and " << second;
  }
}

TEST_F(GpuNccl, TwoRanksCannotShareAGpu) {
  if (!is_one_of_two_ranks(true)) return;
  EXPECT_TRUE(fails_with("ncclCommInitRankConfig: invalid usage", [&] { wait_for_call(); }));
}

TEST_F(DoubleNccl, CallsThatDifferFailOnBothRanks) {
  if (!is_one_of_two_ranks()) return;
  wait_for_call();
  nccl->allreduce(put_for_traffic(Values(DType::float32, {4 + rank})));
  EXPECT_TRUE(fails_with("collectives differ", [&] { wait_for_traffic(); }));
}

TEST_F(DoubleNccl, AnAbortEndsWhatIsPending) {
  connect_alone();
  set_variable("FAKE_CUDA_FAIL", "hang:1");
  nccl->allreduce(put_for_traffic(Values(DType::float32, {4})));
  wait_for_call();
  const Driver::Event event = driver->record_event(Queue::traffic);
  for (int poll = 0; poll < 10; ++poll) ASSERT_FALSE(driver->has_passed(event));
  nccl.reset();
  EXPECT_TRUE(driver->has_passed(event));
}

TEST_F(DoubleNccl, NamesTheCallThatFailed) {
  const Tensor values = put_for_traffic(Values(DType::float32, {4}));
  const Bytes bytes = bytes_of(values);
  const auto expect_named = [&](const std::string& failure, const std::string& text, const auto& action) {
    connect_alone();
    set_variable("FAKE_CUDA_FAIL", failure + ":1");
    EXPECT_TRUE(fails_with(text, [&] {
      action();
      wait_for_traffic();
    }));
    set_variable("FAKE_CUDA_FAIL", "");
  };
  expect_named("ncclAllReduce", "ncclAllReduce", [&] { nccl->allreduce(values); });
  expect_named("ncclReduceScatter", "ncclReduceScatter", [&] { nccl->reduce_scatter(values); });
  expect_named("ncclAllGather", "ncclAllGather", [&] { nccl->allgather(bytes); });
  expect_named("ncclBroadcast", "ncclBroadcast", [&] { nccl->broadcast_each({&bytes, 1}); });
  expect_named("ncclCommInitRankConfig", "ncclCommInitRankConfig", [&] { connect_alone(); });
  expect_named("async", "ncclAllGather: remote process exited", [&] { nccl->allgather(bytes); });
}

}  // namespace
}  // namespace poseidon::test

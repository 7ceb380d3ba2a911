// bench_exchange METHOD REPEATS BYTES [cuda|TURNS]: times the sum or mean of all workers' float32 values, as JSON.
//
// `mpi` is MPI_Allreduce, and `gradient` a Model's push and wait by the scheme of the settings. Before and after their
// timed repeats, the first worker prints a line and all pause, so that whoever watches can read the hosts' counters.
// `both` lets MPI_Allreduce and Session::allreduce take TURNS, on the same memory and the same cores.
// With `cuda` the values lie on a GPU, and the methods are `gradient` and `nccl`, which is one ncclAllReduce.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <mpi.h>
#include <poseidon/poseidon.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>
#include <thread>

#include "bench/programs/gpu_values.h"

namespace {

struct Contender {
  int rank = 0;
  int size = 0;
  std::function<void()> barrier;
  std::function<void()> exchange;
  bool takes_mean = false;
  GpuValues* gpu = nullptr;
};

Contender mpi_allreduce(std::vector<float>& values) {
  Contender contender;
  MPI_Comm_rank(MPI_COMM_WORLD, &contender.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &contender.size);
  contender.barrier = [] { MPI_Barrier(MPI_COMM_WORLD); };
  contender.exchange = [&values] {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  };
  return contender;
}

/// One exchange that is not timed, and whose result is checked.
void warm_up(const Contender& contender, std::vector<float>& values) {
  std::ranges::fill(values, static_cast<float>(2 * contender.rank));
  if (contender.gpu != nullptr) contender.gpu->upload();
  contender.exchange();
  if (contender.gpu != nullptr) contender.gpu->download();
  const int expected = (contender.size - 1) * (contender.takes_mean ? 1 : contender.size);
  if (std::ranges::count(values, static_cast<float>(expected)) != std::ssize(values)) {
    throw std::runtime_error("the exchange gave a wrong result");
  }
  std::ranges::fill(values, 0.0F);
  if (contender.gpu != nullptr) contender.gpu->upload();
}

/// The counter of each interface of this host, but loopback.
std::map<std::string, std::int64_t> sent_bytes() {
  constexpr int received_columns = 8;
  std::map<std::string, std::int64_t> counts;
  std::ifstream table("/proc/net/dev");
  for (std::string line; std::getline(table, line);) {
    std::istringstream words(line);
    std::string name;
    std::int64_t count = 0;
    words >> name;
    for (int column = 0; column <= received_columns; ++column) words >> count;
    if (words && name != "lo:") counts[name] = count;
  }
  return counts;
}

std::string time_ms(const Contender& contender, int repeats) {
  std::vector<double> times_ms(repeats);
  for (double& time : times_ms) {
    contender.barrier();
    const auto start = std::chrono::steady_clock::now();
    contender.exchange();
    time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  return fmt::format("[{}]", fmt::join(times_ms, ", "));
}

void measure_between_marks(const Contender& contender, int repeats, std::vector<float>& values) {
  const auto mark = [&](const std::string& json) {
    contender.barrier();
    if (contender.rank == 0) fmt::print("{}\n", json);
    std::fflush(stdout);
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
  };
  warm_up(contender, values);
  mark("{}");
  mark(fmt::format(R"({{"ms": {}}})", time_ms(contender, repeats)));
}

void take_turn(const char* method, const Contender& contender, int repeats, bool is_first, std::vector<float>& values) {
  if (is_first) warm_up(contender, values);
  contender.barrier();
  std::map<std::string, std::int64_t> before = sent_bytes();
  const std::string ms = time_ms(contender, repeats);
  contender.barrier();
  std::int64_t counted_bytes = 0;
  for (const auto& [name, count] : sent_bytes()) counted_bytes = std::max(counted_bytes, count - before[name]);
  if (contender.rank > 0) return;
  fmt::print("{{\"method\": \"{}\", \"ms\": {}, \"counted_bytes\": {}}}\n", method, ms, counted_bytes);
}

void take_turns(int turns, int repeats, std::vector<float>& values) {
  for (int turn = 0; turn < turns; ++turn) {
    take_turn("mpi", mpi_allreduce(values), repeats, turn == 0, values);
    poseidon::Session session;
    const poseidon::Tensor tensor(values.data(), {std::ssize(values)});
    const Contender ours{session.rank(), session.size(), [&] { session.barrier(); },
                         [&] { session.allreduce(tensor); }};
    take_turn("poseidon", ours, repeats, turn == 0, values);
  }
}

void measure_in_session(poseidon::Session& session, bool plain_nccl, bool on_gpu, int repeats,
                        std::vector<float>& values) {
  std::optional<GpuValues> gpu;
  if (on_gpu) gpu.emplace(session, values);
  Contender contender{session.rank(), session.size(),       [&] { session.barrier(); }, {},
                      !plain_nccl,    gpu ? &*gpu : nullptr};
  if (plain_nccl) {
    contender.exchange = [&] { gpu->nccl_allreduce(); };
    return measure_between_marks(contender, repeats, values);
  }
  const poseidon::Tensor tensor = gpu ? gpu->tensor() : poseidon::Tensor(values.data(), {std::ssize(values)});
  const poseidon::Parameter parameter{"values", {nullptr, tensor.dtype, tensor.shape}};
  poseidon::Model model = gpu ? session.add_model({parameter}, gpu->gpu()) : session.add_model({parameter});
  contender.exchange = [&] {
    model.push(0, {tensor});
    model.wait(0);
  };
  measure_between_marks(contender, repeats, values);
}

}  // namespace

int main(int argc, char** argv) {
  const bool on_gpu = argc == 5 && std::string_view(argv[4]) == "cuda";
  const std::string method = argc == 4 || argc == 5 ? argv[1] : "";
  const bool in_session = (method == "gradient" && (argc == 4 || on_gpu)) || (method == "nccl" && on_gpu);
  if (!in_session && !(method == "mpi" && argc == 4) && !(method == "both" && argc == 5 && !on_gpu)) {
    fmt::print(stderr,
               "usage: bench_exchange mpi|gradient REPEATS BYTES, both REPEATS BYTES TURNS, or nccl|gradient REPEATS "
               "BYTES cuda\n");
    return 2;
  }
  const int repeats = std::stoi(argv[2]);
  std::vector<float> values(std::stoull(argv[3]) / sizeof(float));
  if (in_session) {
    return poseidon::run(
        {}, [&](auto& session) { measure_in_session(session, method == "nccl", on_gpu, repeats, values); });
  }
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  method == "both" ? take_turns(std::stoi(argv[4]), repeats, values)
                   : measure_between_marks(mpi_allreduce(values), repeats, values);
  return MPI_Finalize();
}

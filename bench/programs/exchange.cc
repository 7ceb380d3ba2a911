// bench_exchange METHOD REPEATS BYTES [TURNS] [cuda]: times the sum or mean of all workers' float32 values, as JSON.
//
// `mpi` is MPI_Allreduce, `session` Session::allreduce, and `gradient` a Model's push and wait by the scheme of the
// settings. Before and after their timed repeats, the first worker prints a line and all pause, so that whoever watches
// can read the hosts' counters. `both` lets MPI_Allreduce and Session::allreduce take TURNS, on the same memory and the
// same cores. With `cuda` the values lie on a GPU. `nccl`, one ncclAllReduce, then stands for `mpi`, and takes turns
// with `gradient`.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <mpi.h>
#include <poseidon/poseidon.h>

#include <algorithm>
#include <chrono>
#include <cmath>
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
  // No lossless code can shorten these, so the times are the link's.
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::ldexp(1.1F, -static_cast<int>(i % 40));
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

/// `turns` is for the method `both`.
void measure_in_session(poseidon::Session& session, const std::string& method, bool on_gpu, int repeats, int turns,
                        std::vector<float>& values) {
  std::optional<GpuValues> gpu;
  if (on_gpu) gpu.emplace(session, values);
  const auto contender = [&](std::function<void()> exchange, bool takes_mean) {
    return Contender{session.rank(),      session.size(), [&] { session.barrier(); },
                     std::move(exchange), takes_mean,     gpu ? &*gpu : nullptr};
  };
  const Contender nccl = contender([&] { gpu->nccl_allreduce(); }, /*takes_mean=*/false);
  if (method == "nccl") return measure_between_marks(nccl, repeats, values);

  const poseidon::Tensor tensor = gpu ? gpu->tensor() : poseidon::Tensor(values.data(), {std::ssize(values)});
  const poseidon::Parameter parameter{"values", {nullptr, tensor.dtype, tensor.shape}};
  if (method == "session") {
    return measure_between_marks(contender([&] { session.allreduce(tensor); }, /*takes_mean=*/false), repeats, values);
  }
  poseidon::Model model = gpu ? session.add_model({parameter}, gpu->gpu()) : session.add_model({parameter});
  const auto push_and_wait = [&] {
    model.push(0, {tensor});
    model.wait(0);
  };
  const Contender ours = contender(push_and_wait, /*takes_mean=*/true);
  if (method == "gradient") return measure_between_marks(ours, repeats, values);
  for (int turn = 0; turn < turns; ++turn) {
    take_turn("nccl", nccl, repeats, turn == 0, values);
    take_turn("poseidon", ours, repeats, turn == 0, values);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const bool on_gpu = std::string_view(argv[argc - 1]) == "cuda";
  const std::string method = argc > 1 ? argv[1] : "";
  const bool is_known = method == "both" || method == "gradient" || method == (on_gpu ? "nccl" : "mpi") ||
                        (method == "session" && !on_gpu);
  if (!is_known || argc != (method == "both" ? 5 : 4) + (on_gpu ? 1 : 0)) {
    fmt::print(
        stderr,
        "usage: bench_exchange mpi|nccl|session|gradient REPEATS BYTES [cuda], or both REPEATS BYTES TURNS [cuda]\n");
    return 2;
  }
  const int repeats = std::stoi(argv[2]);
  const int turns = method == "both" ? std::stoi(argv[4]) : 0;
  std::vector<float> values(std::stoull(argv[3]) / sizeof(float));
  if (on_gpu || method == "gradient" || method == "session") {
    return poseidon::run({},
                         [&](auto& session) { measure_in_session(session, method, on_gpu, repeats, turns, values); });
  }
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  method == "both" ? take_turns(turns, repeats, values) : measure_between_marks(mpi_allreduce(values), repeats, values);
  return MPI_Finalize();
}

// bench_scaling TENSORS SIDE STEPS: the runtime's time and memory for so many SIDE × SIDE gradients, with no computing.
//
// The values are small whole numbers, so that with a power of two of workers every mean is exact. Each worker checks
// all of them in every step.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poseidon/poseidon.h>

#include <chrono>
#include <vector>

#include "bench/programs/resident.h"
#include "runtime/job/job.h"
#include "runtime/step/adapter.h"

namespace {

using namespace poseidon;

double ms_of(const std::function<void()>& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

/// In a step, a worker's gradient has (rank + step + tensor) % 7 + column % 5 in every row.
class Gradients {
 public:
  Gradients(std::size_t count, std::int64_t side)
      : side_(side), values_(count, std::vector<float>(side * side)), x_(count, std::vector<float>(side)) {}

  [[nodiscard]] std::vector<Parameter> parameters() const {
    std::vector<Parameter> all;
    while (all.size() < values_.size()) {
      all.push_back({std::to_string(all.size()), {nullptr, DType::float32, {side_, side_}}, FactorKind::linear, 1});
    }
    return all;
  }

  /// As factors where the plan wants them.
  std::vector<Gradient> fill(const Model& model, int rank, int step) {
    std::vector<Gradient> all;
    for (std::size_t tensor = 0; tensor < values_.size(); ++tensor) {
      std::vector<float>& x = x_[tensor];
      for (std::int64_t column = 0; column < side_; ++column) x[column] = value(rank, step, tensor, column);
      const bool is_dense = model.plan()[tensor].scheme != "sfb";
      Gradient& gradient = all.emplace_back(Gradient{{values_[tensor].data(), {side_, side_}}, is_dense});
      if (!is_dense) gradient.factors = {{{x.data(), {1, side_}}, {ones_.data(), {1, side_}}}};
      for (std::int64_t row = 0; is_dense && row < side_; ++row) std::ranges::copy(x, &values_[tensor][row * side_]);
    }
    return all;
  }

  [[nodiscard]] std::int64_t count_wrong(int workers, int step) const {
    std::int64_t wrong = 0;
    std::vector<float> mean(side_);
    for (std::size_t tensor = 0; tensor < values_.size(); ++tensor) {
      for (std::int64_t column = 0; column < side_; ++column) {
        mean[column] = 0;
        for (int rank = 0; rank < workers; ++rank) mean[column] += value(rank, step, tensor, column);
        mean[column] /= static_cast<float>(workers);
      }
      for (std::int64_t row = 0; row < side_; ++row) {
        wrong += std::equal(mean.begin(), mean.end(), &values_[tensor][row * side_]) ? 0 : 1;
      }
    }
    return wrong;
  }

 private:
  static float value(int rank, int step, std::size_t tensor, std::int64_t column) {
    return static_cast<float>((rank + step + tensor) % 7 + column % 5);
  }

  std::int64_t side_;
  std::vector<std::vector<float>> values_;
  std::vector<std::vector<float>> x_;
  std::vector<float> ones_ = std::vector<float>(side_, 1);
};

std::int64_t control_messages_sent(Session& session) {
  Engine& engine = Adapter::job_of(session).engine();
  std::uint64_t count = 0;
  engine.locked([&] { count = engine.transport().control_messages_sent(); });
  return static_cast<std::int64_t>(count);
}

void measure(Session& session, Gradients& gradients, int steps) {
  static_cast<void>(session.add_model({}));     // The planner's measurements do not depend on the model.
  std::ofstream("/proc/self/clear_refs") << 5;  // Starts the peak anew.
  const std::int64_t before_bytes = status_bytes("VmRSS:");
  std::optional<Model> model;
  const double plan_ms = ms_of([&] { model.emplace(session.add_model(gradients.parameters())); });
  std::vector<double> steps_ms;
  std::int64_t wrong_rows = 0;
  std::int64_t control_messages = -control_messages_sent(session);
  for (int step = 0; step < steps; ++step) {
    const std::vector<Gradient> all = gradients.fill(*model, session.rank(), step);
    session.barrier();
    steps_ms.push_back(ms_of([&] {
      for (std::size_t tensor = all.size(); tensor-- > 0;) model->push(tensor, all[tensor]);
      model->wait_all();
    }));
    wrong_rows += gradients.count_wrong(session.size(), step);
  }
  control_messages += control_messages_sent(session);
  session.allreduce({&control_messages, {1}}, Reduction::max);
  session.allreduce({&wrong_rows, {1}});
  if (!session.is_chief()) return;
  fmt::print(R"({{"plan_ms": {}, "ms": [{}], "peak_bytes": {}, "wrong_rows": {}, "control_messages": {}}})"
             "\n",
             plan_ms, fmt::join(steps_ms, ", "), status_bytes("VmHWM:") - before_bytes, wrong_rows, control_messages);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    fmt::print(stderr, "usage: bench_scaling TENSORS SIDE STEPS\n");
    return 2;
  }
  Gradients gradients(std::stoul(argv[1]), std::stoll(argv[2]));
  return run({}, [&](Session& session) { measure(session, gradients, std::stoi(argv[3])); });
}

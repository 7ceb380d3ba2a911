// bench_memory WIDTH ROWS STEPS: what a session adds to a worker's resident memory, Open MPI's and oneDNN's included.
//
// The model is 784-WIDTH-WIDTH-10 with biases, and a step has between ROWS / 2 and ROWS rows.
#include <fmt/core.h>
#include <poseidon/poseidon.h>

#include <string>
#include <vector>

#include "bench/programs/resident.h"

int main(int argc, char** argv) {
  using namespace poseidon;
  if (argc != 4) {
    fmt::print(stderr, "usage: bench_memory WIDTH ROWS STEPS\n");
    return 2;
  }
  const std::int64_t width = std::stoll(argv[1]);
  const std::int64_t most_rows = std::stoll(argv[2]);
  const std::int64_t steps = std::stoll(argv[3]);

  std::vector<Parameter> parameters;
  std::vector<std::vector<float>> memory;
  std::vector<Tensor> gradients;
  std::size_t gradient_bytes = 0;
  for (const Shape& shape : {Shape{width, 784}, {width}, {width, width}, {width}, {10, width}, {10}}) {
    const std::size_t count = Tensor(nullptr, DType::float32, shape).count();
    const FactorKind kind = shape.size() == 2 ? FactorKind::linear : FactorKind::none;
    parameters.push_back(
        {std::to_string(parameters.size()), {memory.emplace_back(count, 1.0F).data(), shape}, kind, most_rows});
    gradient_bytes += gradients.emplace_back(memory.emplace_back(count, 1.0F).data(), shape).size_bytes();
  }
  const std::vector<float> factor(most_rows * std::max<std::int64_t>(width, 784), 1.0F);
  const std::int64_t before_bytes = status_bytes("VmRSS:");

  return run({}, [&](Session& session) {
    Model model = session.add_model(parameters);
    std::int64_t early_bytes = 0;
    for (std::int64_t step = 0; step < steps; ++step) {
      const std::int64_t rows = most_rows - step * (7 + session.rank()) % (most_rows / 2 + 1);
      for (std::size_t index = parameters.size(); index-- > 0;) {
        const Shape& shape = gradients[index].shape;
        Gradient gradient{gradients[index], shape.size() == 1};
        if (shape.size() == 2)
          gradient.factors = {{{factor.data(), {rows, shape[1]}}, {factor.data(), {rows, shape[0]}}}};
        if (shape.size() == 2) model.push_input(index, gradient.factors.front().input);
        model.push(index, gradient);
      }
      model.wait_all();
      if (step == steps / 10) early_bytes = status_bytes("VmRSS:");
    }
    if (!session.is_chief()) return;
    fmt::print("{{\"gradient_bytes\": {}, \"peak_bytes\": {}, \"growth_bytes\": {}}}\n", gradient_bytes,
               status_bytes("VmHWM:") - before_bytes, status_bytes("VmRSS:") - early_bytes);
  });
}

// `gpu_scenario NAME [CALL:N]`: the ranks of a job on GPUs that a test watches from outside. After two steps, worker 1
// sets FAKE_CUDA_FAIL to the second argument.
#include <fmt/core.h>

#include <map>

#include "tests/mpi/place.h"

namespace {

using namespace poseidon;
using namespace poseidon::test;

/// A layer that has factors, a table, and a dense parameter.
class Trainer {
 public:
  Trainer(Session& session, Where where)
      : session_(session),
        place_(session, where),
        model_(place_.add_model({{"fc.weight", {nullptr, DType::float32, {300, 300}}, FactorKind::linear, 1},
                                 {"table", {nullptr, DType::float32, {9, 300}}, FactorKind::embedding, 1},
                                 {"dense", {nullptr, DType::float32, {dense_values}}}})) {}

  void step(std::int64_t table_row = 8) {
    Values index(DType::int64, {1});
    *static_cast<std::int64_t*>(index.view().data) = table_row;
    Placed indices = place_.put(index);
    std::mt19937_64 generator(session_.rank());
    Placed row = place_.put(Values::random(DType::float32, {1, 300}, generator));
    dense_.assign(Values::random(DType::float32, {dense_values}, generator));
    model_.push(2, {dense_.view()}, place_.stream());
    model_.push(1, {table_.view(), false, {{indices.view(), row.view()}}}, place_.stream());
    model_.push(0, {weight_.view(), false, {{row.view(), row.view()}}}, place_.stream());
    model_.wait_all(place_.stream());
  }

  void print_hash() {
    std::string all;
    for (Placed* each : {&weight_, &table_, &dense_}) all += text_of(bytes_of(each->fetch().view()));
    fmt::print("hash {}\n", std::hash<std::string>()(all));
  }

 private:
  static constexpr std::int64_t dense_values = 1 << 20;
  Session& session_;
  Place place_;
  Placed weight_ = place_.filled(DType::float32, {300, 300}, 0);
  Placed table_ = place_.filled(DType::float32, {9, 300}, 0);
  Placed dense_ = place_.filled(DType::float32, {dense_values}, 0);
  Model model_;
};

void train(Session& session, Where where, const char* fault) {
  Trainer trainer(session, where);
  for (int step = 0; step < 4; ++step) {
    if (step == 2 && session.rank() == 1) setenv("FAKE_CUDA_FAIL", fault, 1);
    trainer.step();
  }
  trainer.print_hash();
}

}  // namespace

int main(int argc, char** argv) {
  const char* fault = argc > 2 ? argv[2] : "";
  const std::map<std::string, std::function<void(Session&)>> scenarios{
      {"own_gpus", [=](Session& session) { train(session, Where::own_gpu, fault); }},
      {"one_gpu", [=](Session& session) { train(session, Where::shared_gpu, fault); }},
      {"bad_index", [](Session& session) { Trainer(session, Where::own_gpu).step(session.rank() == 1 ? 9 : 0); }},
  };
  return run({}, scenarios.at(argc > 1 ? argv[1] : ""));
}

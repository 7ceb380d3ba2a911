// The inside of a `Model`: counts the steps, checks the caller's part in them, and routes each parameter to its bucket.
#pragma once

#include <poseidon/model.h>

#include <memory>
#include <mutex>
#include <vector>

#include "runtime/plan/plan.h"
#include "runtime/sync/background_check.h"
#include "runtime/sync/bucket.h"

namespace poseidon {

class __attribute__((visibility("hidden"))) Model::State {
 public:
  State(std::shared_ptr<Job> job, std::shared_ptr<Collectives> collectives, Device& device,
        std::vector<Parameter> parameters, std::span<const Layer> layers, std::span<const Choice> choices,
        const Rates& rates);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  void set_samples(std::int64_t samples);
  void push_input(std::size_t index, const ConstTensor& input, Stream stream);
  void push(std::size_t index, const Gradient& gradient, Stream stream);
  bool wait(std::size_t index, Stream stream);
  std::int64_t row_count(std::size_t index);
  void read_rows(std::size_t index, const Tensor& indices, const Tensor& values, Stream stream);
  void mend_replicas(Stream stream);
  Job& job() { return *job_; }
  [[nodiscard]] const std::vector<LayerPlan>& plan() const { return plan_; }
  std::uint64_t bytes_sent(std::size_t index);

 private:
  struct Route {
    std::shared_ptr<Bucket> bucket;
    std::size_t member = 0;
    std::uint64_t pushes = 0;
    bool awaits_wait = false;
    LayerId id = no_layer;
    std::string gradient_name =
        {};  ///< For errors. Making it at each push would take longer than the rest of the push.
  };

  Route& route_of(std::size_t index);
  std::span<const ScaledFactors> rows_of(std::size_t index);
  void check_may_push(std::size_t index);
  void check_step_is_whole(std::size_t index) const;
  [[nodiscard]] Awaited awaited(std::size_t index) const;
  void finish(const Route& route);
  /// For a call that has just ended.
  void record_span(Span::Kind kind, const Route& route, Clock::time_point begin, bool has_product = false);

  std::shared_ptr<Job> job_;
  Device& device_;
  std::vector<Parameter> parameters_;
  std::vector<LayerPlan> plan_;
  std::vector<const Route*> factor_routes_;  ///< By priority.

  std::mutex mutex_;
  std::vector<Route> routes_;
  BackgroundCheck replica_check_;
  std::uint64_t whole_steps_ = 0;  ///< Those in which every parameter has been pushed.
  std::size_t pushes_in_step_ = 0;
  std::int64_t samples_ = 1;
};

}  // namespace poseidon

// One worker's copy of a framework's model. A framework cannot promise what a Model needs: that the parameters are
// known beforehand, and that each has one gradient in each step. A Replica takes what comes, and makes Models for it.
//
// A gradient comes in *parts*. A *round* pushes one part for everything in the plan, and waits for the means. The first
// round leaves during backward, and is an ordinary step's only one. A part that cannot go in it is *held* for a later
// round: before the first plan, for a new parameter, or because another part has left already. A *common* part, such as
// an old gradient that is added to, travels only if it differs between the workers.
//
// An adapter derives from this class to hand over its tensors and to take them back. step.h ends each step.
#pragma once

#include <poseidon/session.h>

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/step/row_history.h"
#include "runtime/step/shared_buffers.h"
#include "runtime/sync/replica_check.h"

namespace poseidon {

/// What a worker tells the others of a model in the roll call.
struct StepReport {
  std::vector<std::pair<std::string, int>> unplanned;  ///< Names and sparse dimensions.
  std::size_t later_rounds = 0;
  bool rows_have_changed = false;
  bool has_buffers = false;
  std::map<std::string, std::uint64_t> common;  ///< This and the rest are from `Replica::Summary`.
  bool starts_step = true;
  std::int64_t sample = 0;
  std::string note;

  static auto fields(auto& self) {
    return std::tie(self.unplanned, self.later_rounds, self.rows_have_changed, self.has_buffers, self.common,
                    self.starts_step, self.sample, self.note);
  }
};

class POSEIDON_API Replica {
 public:
  /// The adapter's number for a parameter. It means nothing to other workers, who go by the names.
  using Key = std::int64_t;
  /// A parameter's dense gradient and its sparse one are planned apart. The latter is known by its sparse dimensions.
  static constexpr int dense = -1;

  using Schemes = std::map<Key, std::pair<std::string, bool>>;

  struct Part {
    /// A sparse one has one pair of factors: its entries' places along the sparse dimensions, and their values.
    Gradient gradient;
    int sparse_dims = dense;
    std::size_t ticket = 0;  ///< `receive` gets it back if the buffer holds a part of the mean.
  };

  /// What an adapter knows at the end of backward.
  struct Summary {
    std::map<Key, std::uint64_t> common;  ///< Of each common part, a number that is equal only if the parts are.
    bool starts_step = true;              ///< False while gradients accumulate. The replica check counts only steps.
    std::int64_t sample = 0;              ///< Differs between workers whose replicas may be drifting.
    std::string note;                     ///< For every worker's `check`.
    Stream stream = nullptr;              ///< Where the rest of the step is queued.
  };

  explicit Replica(Session& session);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  virtual ~Replica();

  // For the adapter.

  /// In the order of forward, whenever they change. Their weights have no data, and their rows are not read.
  void set_parameters(const std::vector<std::pair<Key, Parameter>>& parameters);
  /// Before a step's first part, as `Model::set_samples`.
  void set_samples(std::int64_t samples);
  /// Adds to the layer's factor rows in this step, whether or not it gives them as factors.
  void count_rows(Key key, std::int64_t rows) { entries_.at(key).rows += rows; }
  /// For the next plan, as in `Parameter`.
  void expect_factors(Key key, DType type, bool allow_tf32);
  void push_input(Key key, const ConstTensor& input, Stream stream);
  /// Returns whether the part has left. Its buffer, and the factors of one that is held, are in use until `receive`.
  bool add(Key key, Part part, Stream stream);
  [[nodiscard]] std::uint64_t bytes_sent(Key key) const;
  /// Between two steps, once the workers exchange updates.
  void drop_plan();
  ReplicaCheck& replica_check() { return replica_check_; }
  /// If it has any, the adapter has called `sum` by the end of `summarise`.
  SharedBuffers& buffers() { return buffers_; }
  /// A collective that counts a step, and runs the replica check if one is due.
  void check_weights(bool samples_differ);

  // For the step.

  /// Completes this worker's side of the first round. It does so once in a step, however often it is called.
  const StepReport& report(std::int64_t samples, bool takes_part);
  /// A collective, with the reports of the workers that train. It takes as many rounds as any of them needs.
  void exchange(std::span<const StepReport* const> reports, bool takes_part);
  /// A collective, after `end_step`. It plans again if the job's compression has changed.
  void follow_compression();
  /// Hands the means back, or drops them.
  void end_step(bool has_result);
  /// Returns why the mean would be wrong. Every worker takes the same notes, and must give the same answer.
  virtual std::optional<std::string> check(const std::vector<std::string>& notes, const std::vector<int>& trainers) = 0;

 protected:
  /// If this worker takes part in the step, the adapter first adds all parts that it still has.
  virtual Summary summarise(bool takes_part) = 0;
  /// Adds a dense part for each: its common part, or else an empty one, whose buffer can take the others' mean.
  virtual void add_parts(const std::vector<Key>& keys, bool are_common) = 0;
  /// The GPU that these parameters are on, if any.
  virtual std::optional<int> gpu_of(const std::vector<Key>& keys) = 0;
  /// For each parameter whose dense gradient is in the plan: its scheme, and whether that sends factors.
  virtual void follow_plan(const Schemes& schemes) = 0;
  /// A round has brought a sparse mean. The adapter takes it by `read_rows`, if it wants it.
  virtual void receive_rows(Key key, int sparse_dims, std::int64_t count) = 0;
  /// The tickets of buffers that hold a whole mean, while others may still travel. An adapter that hands those back at
  /// once has little left to do when the last has come, which is when a GPU idles.
  virtual void receive_whole(const std::vector<std::size_t>& tickets) = 0;
  /// The tickets of the other buffers that hold parts of a mean, in the order of the rounds. All else is free again.
  virtual void receive(const std::vector<std::size_t>& tickets) = 0;
  /// All weights, and those that the program is known to have written to since their update.
  virtual std::pair<std::vector<Fingerprint>, std::set<std::string>> fingerprints() = 0;
  /// A collective.
  virtual void copy_from_chief(const std::vector<std::string>& names) = 0;
  virtual void warn(const std::string& text) = 0;

  /// The parameter's type and shape, without data.
  [[nodiscard]] const Tensor& form_of(Key key) const { return entries_.at(key).parameter.weights; }
  void read_rows(Key key, int sparse_dims, const Tensor& indices, const Tensor& values, Stream stream);
  /// A derived class that owns buffers ends the Model first, since that waits for what still travels.
  std::unique_ptr<Model> take_model() { return std::move(model_); }

 private:
  /// The way of one parameter's dense or sparse gradient.
  struct Route {
    std::optional<std::size_t> index;  ///< In the plan.
    std::optional<std::size_t> sent;   ///< The ticket of the part that has left in this round.
    std::vector<Part> held;
    std::int64_t sparse_rows = 0;  ///< In the last part.
  };
  struct Entry {
    Parameter parameter;
    std::map<int, Route> routes;  ///< By sparse dimensions.
    RowHistory history;
    std::optional<DType> factor_type;
    bool allow_tf32 = false;
    bool fits_16_bits = false;
    bool goes_by_factors = false;
    // In this step:
    std::int64_t rows = 0;
    bool has_gradient = false;
    bool has_dense = false;
  };
  struct Planned {
    Key key = 0;
    int sparse_dims = dense;
    Route* route = nullptr;
  };

  void push(Route& route, const Part& part, Stream stream);
  void start_round();
  void finish_round(bool is_only_round = false);
  void plan(const std::set<std::pair<std::string, int>>& added);
  [[nodiscard]] bool is_planned(const std::string& name) const;

  Session& session_;
  std::unordered_map<Key, Entry> entries_;
  std::vector<Key> listed_;
  std::unordered_map<std::string, Key> keys_;  ///< Of the listed parameters, by name.
  std::vector<Planned> planned_;
  std::unique_ptr<Model> model_;
  ReplicaCheck replica_check_;
  SharedBuffers buffers_;
  int planned_bits_ = 0;
  std::int64_t samples_ = 1;

  // From `report` until `end_step`:
  std::optional<StepReport> report_;
  Stream stream_ = nullptr;
  std::vector<std::size_t> means_;
};

}  // namespace poseidon

// A model's plan, and the buckets that carry it out.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/sync/bucket.h"

namespace poseidon {

class Buckets {
 public:
  /// Where one parameter travels.
  struct Seat {
    std::shared_ptr<Bucket> bucket;
    std::size_t member = 0;
    LayerId id = no_layer;
  };

  /// It takes over what `earlier` has not sent yet, for the parameters of the same name and size.
  Buckets(Job& job, Device& device, const std::vector<Parameter>& parameters, std::vector<Layer> layers,
          CostModel costs, const Buckets* earlier);

  /// For the job's present compression. The chief prints the plan, if it is new. No bucket may be travelling.
  void plan();

  // One for each parameter.
  [[nodiscard]] const std::vector<Seat>& seats() const { return seats_; }
  [[nodiscard]] const std::vector<LayerPlan>& layer_plans() const { return layer_plans_; }

 private:
  Job& job_;
  Device& device_;
  const std::vector<Parameter>& parameters_;
  std::vector<Layer> layers_;
  CostModel costs_;
  std::map<std::string, CarriedError> errors_;
  std::vector<Seat> seats_;
  std::vector<LayerPlan> layer_plans_;
};

}  // namespace poseidon

// The Store of strong compression. It needs no server, and its workers take their steps together.
#include <xxhash.h>

#include "runtime/async/store_kind.h"
#include "runtime/updates/exchange.h"

namespace poseidon {
namespace {

class CodedStore final : public StoreKind {
 public:
  CodedStore(std::shared_ptr<Job> job, std::span<const std::pair<std::string, Tensor>> tensors, std::int64_t first_step)
      : exchange_(std::move(job), tensors), step_(first_step) {
    for (std::size_t index = 0; index < tensors.size(); ++index) pull_into({index, tensors[index].second.data});
  }

  void push(std::size_t index, const ConstTensor& weights) override {
    // NOLINTNEXTLINE(*-const-cast): it is only read.
    exchange_.note_updates(std::array{Place{index, const_cast<void*>(weights.data)}}, std::array{Adaptation()});
  }
  void end_step() override {
    ++step_;
    // A Store has the program's tensors only during a call.
    if (exchange_.end_step({}, /*samples=*/1)) exchange_.send();
  }
  void pull(std::size_t index, const Tensor& weights) override { pull_into({index, weights.data}); }
  void peek(std::size_t index, const Tensor& weights) override {
    pull(index, weights);
    exchange_.show(std::array{Place{index, weights.data}});
  }

  std::optional<std::int64_t> claim_step(std::int64_t last) override {
    return step_ < last ? std::optional(step_) : std::nullopt;
  }
  std::int64_t finish() override {
    exchange_.finish({});
    return step_;
  }
  std::uint64_t bytes_sent(std::size_t index) override { return exchange_.bytes_sent(index); }

 private:
  using Place = UpdateExchange::Place;

  void pull_into(Place place) { exchange_.write({&place, 1}); }

  UpdateExchange exchange_;
  std::int64_t step_;
};

}  // namespace

std::unique_ptr<StoreKind> make_coded_store(std::shared_ptr<Job> job, const std::vector<Parameter>& parameters,
                                            std::int64_t first_step) {
  std::vector<std::pair<std::string, Tensor>> tensors;
  std::vector<Bytes> weights;
  std::uint64_t checksum = 0;
  for (const Parameter& parameter : parameters) {
    tensors.emplace_back(parameter.name, parameter.weights);
    weights.push_back(bytes_of(parameter.weights));
    checksum = XXH3_64bits_withSeed(weights.back().data(), weights.back().size(), checksum);
  }
  // The link is slow, and the weights are mostly equal already.
  const std::vector<std::uint64_t> all = job->collectives().allgather_values("add_store()", checksum);
  if (std::ranges::count(all, checksum) < std::ssize(all)) {
    job->collectives().copy_from(0, host_device(), weights, "the chief's weights");
  }
  return std::make_unique<CodedStore>(std::move(job), tensors, first_step);
}

}  // namespace poseidon

// A sparse gradient's rows go to every worker as they were pushed, and are neither summed nor made dense.
#include "sfb/sfb.h"
#include "sfb/tensor_pack.h"

namespace poseidon {
namespace {

class SparseScheme final : public Scheme {
 public:
  explicit SparseScheme(const SchemeContext& context) : workers_(context.workers), device_(context.device) {
    for (int worker = 0; worker < workers_.size(); ++worker) packs_.emplace_back(device_);
  }

  void stage(const Gradient& gradient) override {
    std::vector<ConstTensor> tensors;
    for (const auto& [indices, values] : gradient.factors) tensors.insert(tensors.end(), {indices, values});
    packs_[workers_.me()].pack(tensors);
  }

  ByteString metadata() override { return packs_[workers_.me()].layout(); }

  [[nodiscard]] bool starts_ahead() const override { return true; }

  Task exchange(const Round& round) override {
    const Layouts layouts{round.roll_call, round.metadata};
    Task traffic = allgather_packs(workers_, device_, round.id, round.priority, packs_, layouts, bytes_sent_);
    co_await traffic;
  }

  void finish(const Round& round) override {
    rows_.clear();
    for (int worker = 0; worker < workers_.size(); ++worker) {
      const std::vector<Tensor>& tensors = packs_[worker].tensors();
      for (std::size_t next = 0; next < tensors.size(); next += 2) {
        rows_.push_back({{tensors[next], tensors[next + 1]}, round.weights[worker] / round.divisor});
      }
    }
  }

  [[nodiscard]] std::span<const ScaledFactors> rows() const override { return rows_; }

 private:
  const Communicator& workers_;
  Device& device_;
  std::vector<TensorPack> packs_;  ///< One a worker.
  std::vector<ScaledFactors> rows_;
};

}  // namespace

std::unique_ptr<Scheme> make_sparse_scheme(const SchemeContext& context) { return make_scheme<SparseScheme>(context); }

}  // namespace poseidon

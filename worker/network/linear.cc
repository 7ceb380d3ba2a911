// y = x·Wᵀ + b, for a weight W of M outputs by N inputs and a batch of K rows.
//
// With few rows, one GEMM over a wide weight is bound by the cache and not by arithmetic, so both directions go through
// the weight in panels of rows. Forward makes the panel the left operand, which oneDNN streams faster, and transposes
// the small result. Backward first copies the panel to padded rows: a stride that is a power of two would put a whole
// column into one cache set.
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>

#include "worker/base/fail.h"
#include "worker/network/buffer.h"
#include "worker/network/layer.h"

namespace worker {
namespace {

constexpr std::int64_t panel_rows = 256;
constexpr std::int64_t row_padding = 16;

void check(dnnl_status_t status) {
  if (status != dnnl_success) fail("oneDNN's GEMM failed with status {}", static_cast<int>(status));
}

class Linear final : public Layer {
 public:
  Linear(const FittedLayer& layer, const Wiring& wiring)
      : m_(layer.output.size()),
        n_(layer.input.size()),
        k_(wiring.batch),
        wiring_(wiring),
        scratch_(std::min(m_, panel_rows) * (std::max(n_, k_) + row_padding)) {}

  void forward() override {
    const std::int64_t stride = k_ + row_padding;
    for (std::int64_t first = 0; first < m_; first += panel_rows) {
      const std::int64_t rows = std::min(panel_rows, m_ - first);
      check(dnnl_sgemm('N', 'T', rows, k_, n_, 1, wiring_.weight.values + first * n_, n_, wiring_.input.values, n_, 0,
                       scratch_.data(), stride));
      const float* bias = wiring_.bias.values + first;
#pragma omp parallel for
      for (std::int64_t sample = 0; sample < k_; ++sample) {
        float* y = wiring_.output.values + sample * m_ + first;
        for (std::int64_t row = 0; row < rows; ++row) y[row] = scratch_.data()[row * stride + sample] + bias[row];
      }
    }
  }

  void backward_parameters() override {
    float* sums = wiring_.bias.gradient;
    std::fill_n(sums, m_, 0.0F);
    for (std::int64_t sample = 0; sample < k_; ++sample) {
      const float* dy = wiring_.output.gradient + sample * m_;
      for (std::int64_t output = 0; output < m_; ++output) sums[output] += dy[output];
    }
  }

  void multiply_factors() override {
    check(dnnl_sgemm('T', 'N', m_, n_, k_, 1, wiring_.output.gradient, m_, wiring_.input.values, n_, 0,
                     wiring_.weight.gradient, n_));
  }

  void backward_input() override {
    const std::int64_t stride = n_ + row_padding;
    for (std::int64_t first = 0; first < m_; first += panel_rows) {
      const std::int64_t rows = std::min(panel_rows, m_ - first);
#pragma omp parallel for
      for (std::int64_t row = 0; row < rows; ++row) {
        std::copy_n(wiring_.weight.values + (first + row) * n_, n_, scratch_.data() + row * stride);
      }
      check(dnnl_sgemm('N', 'N', k_, n_, rows, 1, wiring_.output.gradient + first, m_, scratch_.data(), stride,
                       first == 0 ? 0.0F : 1.0F, wiring_.input.gradient, n_));
    }
  }

 private:
  std::int64_t m_;
  std::int64_t n_;
  std::int64_t k_;
  Wiring wiring_;
  Buffer scratch_;
};

}  // namespace

std::unique_ptr<Layer> make_linear(const FittedLayer& layer, const Wiring& wiring) {
  return std::make_unique<Linear>(layer, wiring);
}

}  // namespace worker

#include <algorithm>

#include "allreduce/coders.h"
#include "core/code/packing.h"
#include "core/math/default_rounding.h"

namespace poseidon {
namespace {

/// So many values at a time stay in the cache between the steps of their work.
constexpr std::size_t packer_tile_values = 16 * packed_block_values;

class Packer final : public Coder {
 public:
  Packer(const Communicator& workers, const Round& round, Tensor values, Packing packing)
      : workers_(workers), round_(round), values_(std::move(values)), packing_(packing) {}

  [[nodiscard]] std::size_t most_bytes(std::size_t count) const override { return most_packed_bytes(count); }

  std::size_t encode(Range range, Bytes code) override {
    const bool packs_exponents = packing_ == Packing::exponents;
    if (is_float32()) return pack(floats(range), packs_exponents, code);
    std::size_t used = 0;
    for_each_tile(range, 1, [&](Range tile) { used += pack(widened(tile, 0), packs_exponents, code.subspan(used)); });
    return used;
  }

  void take_mean(Range range, std::span<const ConstBytes> codes) override {
    std::vector<ConstBytes> left(codes.begin(), codes.end());
    std::vector<Term> terms(codes.size());
    const int first = first_term();
    for_each_tile(range, codes.size(), [&](Range tile) {
      for (int place = 0; place < workers_.size(); ++place) {
        const int worker = is_float32() ? workers_.in_ring((first + place) % workers_.size()) : place;
        std::span<float> term = scratch(worker, tile);
        if (worker == workers_.me()) term = is_float32() ? floats(tile) : widened(tile, worker);
        if (worker != workers_.me() && round_.weights[worker] != 0) left[worker] = unpack(left[worker], term);
        terms[place] = {std::as_bytes(term).data(), round_.weights[worker]};
      }
      write(tile, [&](std::span<float> mean) {
        combine(Operation::sum, DType::float32, terms, round_.divisor, std::as_writable_bytes(mean));
      });
    });
  }

  std::size_t encode_mean(Range range, std::span<const ConstBytes> codes, Bytes code) override {
    take_mean(range, codes);
    return encode(range, code);
  }

  void decode_mean(Range range, ConstBytes code) override {
    for_each_tile(range, 1,
                  [&](Range tile) { write(tile, [&](std::span<float> mean) { code = unpack(code, mean); }); });
  }

 private:
  [[nodiscard]] bool is_float32() const { return values_.dtype == DType::float32; }
  /// In the ring, the sum of this worker's chunk would start here. Two workers both add all chunks, in one order.
  [[nodiscard]] int first_term() const { return workers_.size() == 2 ? 0 : workers_.ring_position(); }

  [[nodiscard]] std::span<float> floats(Range range) const {
    return {static_cast<float*>(values_.data) + range.begin, range.size()};
  }
  std::span<float> scratch(std::size_t number, Range tile) {
    return std::span(scratch_).subspan(number * packer_tile_values, tile.size());
  }
  std::span<float> widened(Range tile, std::size_t number) {
    const std::span<float> wide = scratch(number, tile);
    convert(values_.dtype, bytes_of(values_, tile).data(), DType::float32, wide.data(), wide.size());
    return wide;
  }

  template <class Fill>
  void write(Range tile, Fill fill) {
    if (is_float32()) return fill(floats(tile));
    fill(scratch(0, tile));
    convert(DType::float32, scratch_.data(), values_.dtype, bytes_of(values_, tile).data(), tile.size());
  }

  template <class Visitor>
  void for_each_tile(Range range, std::size_t scratches, Visitor visit) {
    const DefaultRounding rounding;
    scratch_.resize(std::max(scratch_.size(), scratches * packer_tile_values));
    for (std::size_t begin = range.begin; begin < range.end; begin += packer_tile_values) {
      visit(Range{begin, std::min(range.end, begin + packer_tile_values)});
    }
  }

  const Communicator& workers_;
  const Round& round_;
  Tensor values_;
  Packing packing_;
  std::vector<float> scratch_;
};

}  // namespace

std::unique_ptr<Coder> make_packer(const Communicator& workers, const Round& round, Tensor values, Packing packing) {
  return std::make_unique<Packer>(workers, round, std::move(values), packing);
}

}  // namespace poseidon

// The plan as the chief prints it. It fits on a screen for any model.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/math/tensor_view.h"
#include "runtime/plan/plan.h"
#include "runtime/plan/units.h"

namespace poseidon {
namespace {

/// With two lines above them and perhaps one below, they fill a screen of 24.
constexpr std::size_t most_table_rows = 21;

/// One or more layers. `why` is the first one's.
struct TableRow {
  std::string name;
  std::string shape;
  std::string_view scheme;
  std::string_view why = {};
  double sent_bytes = 0;
  double size_bytes = 0;
  std::size_t layers = 0;

  void add(const TableRow& other) {
    sent_bytes += other.sent_bytes;
    size_bytes += other.size_bytes;
    layers += other.layers;
  }
};

/// As in "block*.fc*.bias".
std::string without_numbers(std::string name) {
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  std::ranges::replace_if(name, is_digit, '*');
  name.erase(std::unique(name.begin(), name.end(), [](char a, char b) { return a == '*' && b == '*'; }), name.end());
  return name;
}

std::vector<TableRow> merge_repeats(const std::vector<TableRow>& rows) {
  std::vector<TableRow> merged;
  std::map<std::tuple<std::string, std::string, std::string_view>, std::size_t> places;
  for (const TableRow& row : rows) {
    const std::string pattern = without_numbers(row.name);
    const auto [place, is_new] = places.try_emplace({pattern, row.shape, row.scheme}, merged.size());
    if (is_new) {
      merged.push_back(row);
    } else {
      merged[place->second].name = pattern;
      merged[place->second].add(row);
    }
  }
  return merged;
}

std::vector<TableRow> sum_up_the_smallest(const std::vector<TableRow>& rows) {
  std::multimap<double, const TableRow*, std::greater<>> by_size;
  for (const TableRow& row : rows) by_size.emplace(row.size_bytes, &row);
  std::map<const TableRow*, TableRow> largest;  // In the model's order.
  std::map<std::string_view, TableRow> others;
  for (const auto& [size_bytes, row] : by_size) {
    if (largest.size() + all_schemes().size() < most_table_rows) {
      largest.emplace(row, *row);
    } else {
      others.try_emplace(row->scheme, TableRow{"other layers", "", row->scheme}).first->second.add(*row);
    }
  }
  std::vector<TableRow> kept;
  for (const auto& [place, row] : largest) kept.push_back(row);
  for (const auto& [scheme, row] : others) kept.push_back(row);
  return kept;
}

std::string format_heading(const CostModel& costs) {
  const auto counted = [](int count, const char* noun) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
  };
  std::string heading = fmt::format("Plan for {} and {}", counted(costs.workers, costs.gpu ? "GPU worker" : "worker"),
                                    counted(costs.servers, "server"));
  if (costs.workers == 1) return heading;
  const char* path = costs.uses_nccl() ? "NCCL"
                     : costs.one_host  ? "shared memory"
                     : costs.sites > 1 ? "slow link"
                                       : "link";
  const std::string copies = costs.gpu ? fmt::format(", copies {:.1f} GB/s", costs.gpu->copy_bytes_per_s * 1e-9) : "";
  return heading + fmt::format(" ({} {:.2f} Gbit/s, latency {}, GEMM {:.0f} GFLOP/s{})", path,
                               costs.rates.link_bytes_per_s * 8e-9, format_time(costs.rates.latency_s),
                               costs.rates.gemm_flops_per_s * 1e-9, copies);
}

}  // namespace

std::string format_plan(std::span<const Layer> layers, std::span<const Choice> choices, const CostModel& costs) {
  std::vector<TableRow> rows;
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const Choice& choice = choices[index];
    rows.push_back({layers[index].name, describe(layers[index].weights.shape), choice.scheme->name, choice.why,
                    static_cast<double>(choice.bytes_per_step), layers[index].size_bytes(), /*layers=*/1});
  }
  if (rows.size() > most_table_rows) rows = merge_repeats(rows);
  if (rows.size() > most_table_rows) rows = sum_up_the_smallest(rows);

  std::vector<std::array<std::string, 5>> lines{{"layer", "shape", "scheme", "bytes", "why"}};
  for (const TableRow& row : rows) {
    lines.push_back({row.layers == 1 ? row.name : fmt::format("{} ({})", row.name, row.layers), row.shape,
                     std::string(row.scheme), format_bytes(row.sent_bytes), std::string(row.why)});
  }
  std::array<std::size_t, 4> widths{};
  for (const auto& line : lines) {
    for (std::size_t column = 0; column < widths.size(); ++column) {
      widths[column] = std::max(widths[column], line[column].size());
    }
  }
  std::string table = format_heading(costs) + "\n";
  for (const auto& line : lines) {
    table += fmt::format("  {:<{}}  {:<{}}  {:<{}}  {:>{}}{}{}\n", line[0], widths[0], line[1], widths[1], line[2],
                         widths[2], line[3], widths[3], line[4].empty() ? "" : "  ", line[4]);
  }
  for (const std::string& line : costs.host.about_sites) table += fmt::format("  {}\n", line);
  const std::string& unlike = costs.rates.unlike_rounding;
  if (!unlike.empty()) table += fmt::format("  Linear layers go dense, so that the replicas stay equal: {}\n", unlike);
  return table;
}

}  // namespace poseidon

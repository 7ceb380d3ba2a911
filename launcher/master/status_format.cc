// The table of nodes for people, for programs, and for Prometheus.
#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <functional>

#include "launcher/master/node_table.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {
namespace {

/// A server takes no steps, and waits all the time.
template <class Number>
std::optional<Number> of_worker(const NodeStatus& node, Number value) {
  return node.report.role == Role::worker ? std::optional(value) : std::nullopt;
}

std::optional<double> waited_s(const NodeStatus& node) {
  return of_worker(node, static_cast<double>(node.report.waited_ms) / 1000);
}

/// All workers have the same.
std::string_view compression_of(std::span<const NodeStatus> nodes) {
  const auto chief = std::ranges::find(nodes, Role::worker, [](const NodeStatus& node) { return node.report.role; });
  return chief == nodes.end() ? "off" : std::string_view(chief->report.compression);
}

Words row_of(const NodeStatus& node) {
  const NodeReport& report = node.report;
  const bool works = report.role == Role::worker;
  Words remarks;
  if (node.is_straggler) remarks.emplace_back("straggler");
  if (report.has_slow_link) remarks.emplace_back("slow link");
  return {std::string(name_of(report.role)),
          std::to_string(report.index),
          report.host,
          report.address,
          report.state,
          works ? std::to_string(report.step) : "",
          node.steps_per_s ? fmt::format("{:.1f}", *node.steps_per_s) : "",
          works ? fmt::format("{:.1f} s", *waited_s(node)) : "",
          node.waiting_share ? fmt::format("{:.0f}%", *node.waiting_share * 100) : "",
          join(remarks, ", ")};
}

template <class Number>
nlohmann::ordered_json or_null(const std::optional<Number>& value) {
  return value ? nlohmann::ordered_json(*value) : nullptr;
}

}  // namespace

std::string status_table(std::span<const NodeStatus> nodes) {
  std::vector<Words> rows{{"role", "index", "host", "address", "state", "step", "steps/s", "waited", "waiting", ""}};
  for (const NodeStatus& node : nodes) rows.push_back(row_of(node));
  for (std::size_t column = 0; column < rows.front().size(); ++column) {
    std::size_t width = 0;
    for (const Words& row : rows) width = std::max(width, row[column].size());
    for (Words& row : rows) row[column].resize(width, ' ');
  }
  std::string table;
  for (const Words& row : rows) table += fmt::format("{}\n", trim(join(row, "  ")));
  if (const std::string_view compression = compression_of(nodes); compression != "off") {
    table += fmt::format("compression: {}\n", compression);
  }
  const auto is_silent = [](const NodeStatus& node) { return node.report.state == "silent"; };
  if (std::ranges::all_of(nodes, is_silent))
    table += "psd_run passes the reports on, and may be suspended, or waiting for a reader of its output\n";
  return table;
}

std::string status_json(std::span<const NodeStatus> nodes) {
  nlohmann::ordered_json status{{"nodes", nlohmann::ordered_json::array()}, {"straggler", nullptr}};
  status["compression"] = compression_of(nodes);
  for (const NodeStatus& node : nodes) {
    const NodeReport& report = node.report;
    status["nodes"].push_back({{"role", name_of(report.role)},
                               {"index", report.index},
                               {"host", report.host},
                               {"address", report.address},
                               {"state", report.state},
                               {"step", or_null(of_worker(node, report.step))},
                               {"steps_per_second", or_null(node.steps_per_s)},
                               {"waited_seconds", or_null(waited_s(node))},
                               {"waiting_ratio", or_null(node.waiting_share)},
                               {"slow_link", or_null(of_worker(node, report.has_slow_link))}});
    if (node.is_straggler) status["straggler"] = report.index;
  }
  return status.dump() + '\n';
}

std::string status_metrics(std::span<const NodeStatus> nodes) {
  using Value = std::function<std::optional<double>(const NodeStatus&)>;
  std::string text;
  const auto add = [&](std::string_view name, std::string_view type, std::string_view help, const Value& value_of) {
    text += fmt::format("# HELP poseidon_{0} {1}\n# TYPE poseidon_{0} {2}\n", name, help, type);
    for (const NodeStatus& node : nodes) {
      const std::optional<double> value = value_of(node);
      if (!value) continue;
      // A report's text is printable ASCII, which Prometheus quotes as JSON does.
      const auto quoted = [](const std::string& label) { return nlohmann::json(label).dump(); };
      const NodeReport& report = node.report;
      text += fmt::format("poseidon_{}{{role=\"{}\",index=\"{}\",host={}{}}} {}\n", name, name_of(report.role),
                          report.index, quoted(report.host),
                          name == "node_state" ? ",state=" + quoted(report.state) : "", *value);
    }
  };
  add("node_state", "gauge", "1 for the state that the node is in.", [](const NodeStatus&) { return 1; });
  add("steps_total", "counter", "Steps that the worker has taken.",
      [](const NodeStatus& node) { return of_worker(node, static_cast<double>(node.report.step)); });
  add("steps_per_second", "gauge", "Over the last ten seconds.", &NodeStatus::steps_per_s);
  add("waited_seconds_total", "counter", "Time for which the worker has waited for others, or for the network.",
      waited_s);
  add("waiting_ratio", "gauge", "The share of the last ten seconds that the worker spent waiting.",
      &NodeStatus::waiting_share);
  add("straggler", "gauge", "1 for the worker that the others wait for.",
      [](const NodeStatus& node) { return of_worker(node, node.is_straggler ? 1.0 : 0.0); });
  add("slow_link", "gauge", "1 for a worker whose host's link is several times slower than the others'.",
      [](const NodeStatus& node) { return of_worker(node, node.report.has_slow_link ? 1.0 : 0.0); });
  return text;
}

}  // namespace poseidon::launcher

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

const char* state_of(bool outsider_is_there) { return outsider_is_there ? "waiting" : "absent"; }

/// Prometheus quotes printable ASCII as JSON does.
std::string quoted_label(const std::string& text) { return nlohmann::json(printable(text)).dump(); }

template <class Number>
nlohmann::ordered_json or_null(const std::optional<Number>& value) {
  return value ? nlohmann::ordered_json(*value) : nullptr;
}

}  // namespace

std::string status_table(std::span<const NodeStatus> nodes, const Membership& membership) {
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
  for (const auto& [name, is_there, reason] : membership.outsiders) {
    table +=
        fmt::format("{}: {}{}{}\n", state_of(is_there), printable(name), reason.empty() ? "" : ": ", printable(reason));
  }
  if (membership.resizes > 0) table += fmt::format("resizes: {}\n", membership.resizes);
  const auto is_silent = [](const NodeStatus& node) { return node.report.state == "silent"; };
  if (!nodes.empty() && std::ranges::all_of(nodes, is_silent))
    table += "psd_run passes the reports on, and may be suspended, or waiting for a reader of its output\n";
  return table;
}

std::string status_json(std::span<const NodeStatus> nodes, const Membership& membership) {
  nlohmann::ordered_json status{{"nodes", nlohmann::ordered_json::array()}, {"straggler", nullptr}};
  status["compression"] = compression_of(nodes);
  status["resizes"] = membership.resizes;
  status["restarts"] = membership.restarts;
  status["outside"] = nlohmann::ordered_json::array();
  for (const auto& [name, is_there, reason] : membership.outsiders)
    status["outside"].push_back(
        {{"name", printable(name)}, {"state", state_of(is_there)}, {"reason", printable(reason)}});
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

std::string status_metrics(std::span<const NodeStatus> nodes, const Membership& membership) {
  using Value = std::function<std::optional<double>(const NodeStatus&)>;
  std::string text;
  const auto declare = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP poseidon_{0} {1}\n# TYPE poseidon_{0} {2}\n", name, help, type);
  };
  const auto add = [&](std::string_view name, std::string_view type, std::string_view help, const Value& value_of) {
    declare(name, type, help);
    for (const NodeStatus& node : nodes) {
      const std::optional<double> value = value_of(node);
      if (!value) continue;
      const NodeReport& report = node.report;
      text += fmt::format("poseidon_{}{{role=\"{}\",index=\"{}\",host={}{}}} {}\n", name, name_of(report.role),
                          report.index, quoted_label(report.host),
                          name == "node_state" ? ",state=" + quoted_label(report.state) : "", *value);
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
  declare("outside", "gauge", "1 for a host or a task that waits to join, or is absent.");
  for (const Outsider& each : membership.outsiders) {
    text +=
        fmt::format("poseidon_outside{{name={},state=\"{}\"}} 1\n", quoted_label(each.name), state_of(each.is_there));
  }
  declare("resizes_total", "counter", "The times that the job's hosts have changed.");
  text += fmt::format("poseidon_resizes_total {}\n", membership.resizes);
  declare("restarts_total", "counter", "The restarts that count against --max_restarts.");
  return text + fmt::format("poseidon_restarts_total {}\n", membership.restarts);
}

}  // namespace poseidon::launcher

#include "launcher/master/node_table.h"

#include <algorithm>

namespace poseidon::launcher {
namespace {

constexpr std::int64_t window_ms = 10'000;
constexpr std::size_t most_reports = 32;
constexpr double silent_s = 5;
/// Differences in the share of time spent waiting that are smaller than this are noise.
constexpr double straggler_gap = 0.1;

/// The others wait for the slowest worker, so it is the one that waits least.
void mark_straggler(std::vector<NodeStatus>& nodes) {
  NodeStatus* least = nullptr;
  double most = 0;
  for (NodeStatus& node : nodes) {
    if (!node.waiting_share) continue;
    most = std::max(most, *node.waiting_share);
    if (least == nullptr || node.waiting_share < least->waiting_share) least = &node;
  }
  if (least != nullptr) least->is_straggler = most - *least->waiting_share > straggler_gap;
}

}  // namespace

std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

NodeTable::NodeTable(int workers, int servers) : workers_(workers) {
  for (int index = 0; index < workers; ++index) entries_.push_back({{NodeReport{Role::worker, index}}});
  for (int index = 0; index < servers; ++index) entries_.push_back({{NodeReport{Role::server, index}}});
}

bool NodeTable::note(NodeReport report, double now_s) {
  report.host = printable(report.host);
  const std::size_t place = report.index + (report.role == Role::server ? workers_ : 0);
  if (place >= entries_.size() || entries_[place].reports.back().role != report.role) throw Error("no such node");
  auto& [reports, heard_s] = entries_[place];
  heard_s = now_s;
  const bool changed = reports.back().state != report.state;
  if (changed) reports.clear();
  reports.push_back(report);
  while (reports.size() > most_reports || (reports.size() > 2 && report.clock_ms - reports[1].clock_ms >= window_ms)) {
    reports.pop_front();
  }
  return changed;
}

std::vector<NodeStatus> NodeTable::status(double now_s) const {
  std::vector<NodeStatus> nodes;
  for (const auto& [reports, heard_s] : entries_) {
    const NodeReport& first = reports.front();
    const NodeReport& last = reports.back();
    NodeStatus& node = nodes.emplace_back(NodeStatus{last});
    if (last.state != "pending" && last.state != "exited" && now_s - heard_s > silent_s) node.report.state = "silent";
    const auto span_ms = static_cast<double>(last.clock_ms - first.clock_ms);
    if (node.report.state != "training" || span_ms <= 0) continue;
    node.steps_per_s = static_cast<double>(last.step - first.step) * 1000 / span_ms;
    node.waiting_share = std::clamp(static_cast<double>(last.waited_ms - first.waited_ms) / span_ms, 0.0, 1.0);
  }
  mark_straggler(nodes);
  return nodes;
}

}  // namespace poseidon::launcher

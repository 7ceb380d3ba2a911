// The master's table: what each rank last reported, and what follows from its recent reports.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/job/cluster.h"
#include "launcher/os/json_line.h"

namespace poseidon::launcher {

struct NodeReport {
  Role role = Role::worker;
  int index = 0;
  std::string host{};
  std::string address{};
  std::string state = "pending";
  std::int64_t step = 0;
  std::int64_t waited_ms = 0;
  /// The rank's own clock, so that a report's delay does not bend a rate.
  std::int64_t clock_ms = 0;
  std::string compression = "off";
  bool has_slow_link = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NodeReport, role, index, host, address, state, step, waited_ms, clock_ms,
                                   compression, has_slow_link)

struct NodeStatus {
  NodeReport report;
  // Over the last ten seconds, for a worker that trains.
  std::optional<double> steps_per_s{};
  std::optional<double> waiting_share{};
  bool is_straggler = false;
};

/// A host or a task that could be in the job, and is not.
struct Outsider {
  std::string name;
  bool is_there = false;  ///< Then it is *waiting*, and otherwise *absent*.
  std::string reason;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Outsider, name, is_there, reason)

struct Membership {
  std::vector<Outsider> outsiders;
  int resizes = 0;
  int restarts = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Membership, outsiders, resizes, restarts)

/// With a question mark for each byte that is not printable ASCII.
std::string printable(std::string text);

class NodeTable {
 public:
  NodeTable(int workers, int servers);

  /// Returns whether the node's state has changed. Throws if the job has no such node.
  bool note(NodeReport report, double now_s);
  /// Workers first.
  [[nodiscard]] std::vector<NodeStatus> status(double now_s) const;

 private:
  struct Entry {
    std::deque<NodeReport> reports;  ///< Never empty, and all in one state.
    double heard_s = 0;
  };

  int workers_;
  std::vector<Entry> entries_;
};

// For people, for programs, and for Prometheus.
std::string status_table(std::span<const NodeStatus> nodes, const Membership& membership = {});
std::string status_json(std::span<const NodeStatus> nodes, const Membership& membership = {});
std::string status_metrics(std::span<const NodeStatus> nodes, const Membership& membership = {});

}  // namespace poseidon::launcher

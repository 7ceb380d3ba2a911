#include "launcher/ship/ship.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "launcher/os/job_folder.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/token.h"
#include "launcher/preflight/preflight.h"
#include "launcher/ship/host_folder.h"
#include "launcher/ship/transfer.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;

/// Each takes ssh, tar and eight descriptors.
constexpr std::size_t transfers_at_once = 64;

/// An empty file with a new name. A host that sees it has this very folder, and needs nothing. If it cannot be made,
/// the survey finds as much, only slower.
class Marker {
 public:
  explicit Marker(const fs::path& root) : path_(root / fmt::format("{}-{}", record_folder, job_token(""))) {
    const Descriptor file(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  }
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;
  ~Marker() { unlink(path_.c_str()); }

  [[nodiscard]] std::string name() const { return path_.filename(); }

 private:
  fs::path path_;
};

std::string quoted_paths(const std::set<std::string>& paths) {
  Words quoted;
  for (const std::string& path : paths) quoted.push_back(shell_quote(path));
  return some_of(quoted);
}

class Shipment {
 public:
  Shipment(const JobSpec& job, Environment environment, const SourceFiles& files)
      : job_(job), environment_(std::move(environment)), files_(files), root_(job.workload.folder) {
    environment_.erase("TAR_OPTIONS");
  }

  /// Returns what it has done.
  Words run(const Words& hosts) {
    survey_hosts(hosts);
    Words changing;
    std::map<std::string, Words> hosts_by_summary;
    for (const auto& [host, plan] : plans_) {
      if (plan.needs_delivery) changing.push_back(host);
      if (const std::string summary = summary_of(plan); !summary.empty()) hosts_by_summary[summary].push_back(host);
    }
    deliver_to(changing);
    Words lines;
    for (const auto& [summary, alike] : hosts_by_summary)
      lines.push_back(fmt::format("{}: {}", some_of(alike), summary));
    if (lines.empty()) lines.push_back("no file was sent, since every host is up to date");
    return lines;
  }

 private:
  void survey_hosts(const Words& hosts) {
    const Marker sign(root_);
    std::string request = header({{"marker", sign.name()}});
    for (const std::string& path : files_.paths) request += to_line({{"path", path}});
    request += to_line({{"end", true}});
    const auto start = [&](const std::string& host, std::list<Transfer>& batch) {
      batch.emplace_back(job_, host, environment_, request, Words());
    };
    transfer_all(hosts, start, [&](const Transfer& transfer) {
      if (transfer.result.contains("is_shared")) return;
      Survey survey;
      for (const Json& entry : transfer.entries) survey[entry.at("path")] = entry.at("found");
      plan_for(transfer.listed_name(), survey);
    });
  }

  void plan_for(const std::string& host, const Survey& survey) {
    if (!source_) source_ = read_source();
    const ShipPlan& plan = plans_[host] =
        plan_shipping(*source_, survey, [&](const std::string& path) { return kind_at(root_, path); });
    if (plan.unwritable.contains("")) {
      problems_.push_back({host, fmt::format("its account may not make {}, or write in it. Make that folder there for "
                                             "the account, or start from a path that every host's account can write",
                                             shell_quote(root_.native()))});
    } else if (!plan.unwritable.empty()) {
      problems_.push_back({host, fmt::format("--ship cannot write in {}, which its account may not change, or which is "
                                             "another file system",
                                             quoted_paths(plan.unwritable))});
    }
    if (plan.conflicts.empty() || job_.history.workers > 0) return;
    problems_.push_back(
        {host, fmt::format("--ship would overwrite or remove what it did not put there, or what has been "
                           "changed since: {}. Move that away on the host, or have git ignore it here",
                           quoted_paths(plan.conflicts))});
  }

  [[nodiscard]] Tree read_source() const {
    if (!files_.refusal.empty()) throw Error(files_.refusal);
    const Pulse heed_signal = [] {
      if (stop_signal() != 0) throw Error(stopped_by_signal());
    };
    Tree source;
    for (const std::string& path : files_.paths) {
      const Version version = version_at(root_, path, heed_signal);
      if (version.kind == Version::Kind::other && job_.history.workers == 0) {
        throw Error(fmt::format("--ship cannot read {}: {}. Move it away, or have git ignore it", shell_quote(path),
                                version.content));
      }
      if (version.kind != Version::Kind::file && version.kind != Version::Kind::link) continue;
      source[path] = version;
      for (std::string folder = path; !(folder = parent_of(folder)).empty();) source[folder] = {Version::Kind::folder};
    }
    return source;
  }

  void deliver_to(const Words& hosts) {
    const JobFolder lists;
    int count = 0;
    const auto start = [&](const std::string& host, std::list<Transfer>& batch) {
      std::string request = header({{"mode", fs::status(root_).permissions() & fs::perms::all},
                                    {"stall_timeout_s", job_.config.stall_timeout_s}});
      std::string names;
      for (const Change& change : plans_.at(host).changes) {
        request += to_line(change);
        if (change.needs_copy()) names += "./" + change.path + '\0';
      }
      // tar runs in the current folder, which is the one to ship.
      const Words pack{"tar",
                       "--create",
                       "--file=-",
                       "--no-recursion",
                       "--hard-dereference",
                       "--mode=u+rw,a-st",
                       "--null",
                       "--no-unquote",
                       "--files-from",
                       lists.write(std::to_string(count++), names)};
      batch.emplace_back(job_, host, environment_, request + to_line({{"end", true}}), names.empty() ? Words() : pack);
    };
    transfer_all(hosts, start, [](const Transfer&) {});
  }

  [[nodiscard]] std::string header(Json fields) const {
    fields.update({{"version", POSEIDON_VERSION}, {"folder", root_.native()}, {"timeout_s", job_.config.timeout_s}});
    return to_line(fields);
  }

  /// Throws at the end, if any host has a problem.
  void transfer_all(const Words& hosts, const std::function<void(const std::string&, std::list<Transfer>&)>& start,
                    const std::function<void(const Transfer&)>& finish) {
    for (auto host = hosts.begin(); host != hosts.end();) {
      std::list<Transfer> batch;
      while (host != hosts.end() && batch.size() < transfers_at_once) start(*host++, batch);
      Transfer::run_all(batch);
      for (const Transfer& transfer : batch) {
        if (transfer.problem.empty()) {
          finish(transfer);
        } else {
          problems_.push_back({transfer.listed_name(), transfer.problem, transfer.is_silent});
        }
      }
    }
    if (!problems_.empty()) throw UnfitHosts(problems_);
  }

  /// Empty if no file changes.
  [[nodiscard]] std::string summary_of(const ShipPlan& plan) const {
    std::size_t sent = 0;
    std::size_t removed = 0;
    std::uintmax_t bytes = 0;
    for (const Change& change : plan.changes) {
      if (change.needs_copy() && !change.after.is_folder()) {
        ++sent;
        std::error_code error;
        const std::uintmax_t size = fs::file_size(root_ / change.path, error);
        if (!error && change.after.kind == Version::Kind::file) bytes += size;
      } else if (change.before != change.after && change.before.exists() && !change.before.is_folder()) {
        ++removed;
      }
    }
    Words parts;
    if (sent > 0) parts.push_back(fmt::format("sent {} ({})", count_of(sent, "file"), size_text(bytes)));
    if (removed > 0) parts.push_back("removed " + count_of(removed, "file"));
    if (!plan.conflicts.empty()) parts.push_back("kept the host's own " + quoted_paths(plan.conflicts));
    return join(parts, ", ");
  }

  const JobSpec& job_;
  Environment environment_;
  const SourceFiles& files_;
  fs::path root_;
  std::optional<Tree> source_;  ///< It is read only if some host has a folder of its own.
  std::map<std::string, ShipPlan> plans_;
  std::vector<HostProblem> problems_;
};

}  // namespace

void Shipper::ship(const JobSpec& job, const Environment& environment, const RunLog& log) {
  Cluster workers = job.cluster;
  std::erase_if(workers.ranks, [](const Node& node) { return node.role != Role::worker || node.host == this_host; });
  if (workers.ranks.empty()) return;
  if (!files_) {
    const Words withheld{job.login.pem_file, "/proc/self/fd/1", "/proc/self/fd/2"};
    files_ = list_source_files(job.workload.folder, withheld, environment);
  }
  for (const std::string& line : Shipment(job, environment, *files_).run(workers.rank_hosts()))
    log.say("ship: " + line);
}

}  // namespace poseidon::launcher

#include "launcher/preflight/preflight.h"

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "launcher/net/remote_command.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/cpu_level.h"
#include "launcher/preflight/host_comparison.h"
#include "launcher/preflight/host_report.h"

namespace poseidon::launcher {
namespace {

/// Each takes an ssh process and four descriptors.
constexpr std::size_t hosts_at_once = 128;

struct Probe : Dialogue {
  using Dialogue::Dialogue;
  HostReport report;
  Address address;
  int port = 0;  ///< At which it listens, for the others to try.
};

void await_answers(const std::vector<Probe*>& probes) {
  Dialogue::await_answers(std::vector<Dialogue*>(probes.begin(), probes.end()));
}

class Preflight {
 public:
  Preflight(Job& job, const Environment& environment, const RunLog& log)
      : job_(job), environment_(environment), log_(log), spans_hosts_(!job.cluster.is_local()) {
    for (const Node& node : job.cluster.ranks) duties_[node.host].emplace(name_of(node.role));
    duties_[job.cluster.master].emplace("master");
    duties_[this_host].emplace("mpirun");
  }

  void run() {
    Words far = job_.cluster.rank_hosts();
    if (std::ranges::find(far, job_.cluster.master) == far.end()) far.push_back(job_.cluster.master);
    std::erase(far, this_host);
    std::size_t first = 0;
    do {
      check(std::span(far).subspan(first, std::min(hosts_at_once, far.size() - first)));
    } while ((first += hosts_at_once) < far.size());

    for (Node& node : job_.cluster.ranks) node.host = names_.at(node.host);
    job_.cluster.master = names_.at(job_.cluster.master);
    job_.subnets.assign(subnets_.begin(), subnets_.end());
    if (cpu_levels_.size() > 1 &&
        job_.forwarded.try_emplace(cpu_level_variable, lowest_cpu_level(cpu_levels_)).second) {
      log_.note(fmt::format("the workers' CPUs differ, so all get {}={}", cpu_level_variable,
                            job_.forwarded.at(cpu_level_variable)));
    }
  }

 private:
  /// This host takes part in every batch, as its first.
  void check(std::span<const std::string> far) {
    std::list<Probe> probes;
    std::vector<Probe*> all{&probes.emplace_back(job_.login, this_host, command_for(this_host), environment_)};
    for (const std::string& host : far)
      all.push_back(&probes.emplace_back(job_.login, host, command_for(host), environment_));
    await_answers(all);
    for (Probe& probe : probes) read_report(probe, probes.front().report);
    compare_hosts(all);
    throw_problems();

    job_.mpi = probes.front().report.mpi;
    for (const Probe& probe : probes) identify(probe);
    if (!far.empty() && (spans_hosts_ || !job_.meeting)) choose_addresses(all);
    throw_problems();
    if (const auto chief = std::ranges::find(all, job_.cluster.chiefs_host(), &Probe::host); chief != all.end()) {
      job_.rendezvous = {spans_hosts_ ? (*chief)->address.ip : job_.rendezvous.host, (*chief)->report.free_port};
    }
    std::erase_if(all, [&](const Probe* probe) { return probe->report.mpi.empty(); });
    if (spans_hosts_) check_reach(all);
    throw_problems();
  }

  [[nodiscard]] Words command_for(const std::string& host) const {
    Fields request = job_.workload.fields();
    for (const std::string& duty : duties_.at(host)) request.add("duty", duty);
    if (job_.forwarded.contains("PYTHONPATH")) request.add("python_path", job_.forwarded.at("PYTHONPATH"));
    Words argv = program_lookup(job_.program_folder, job_.workload, job_.forwarded);
    append(argv, {"psd_run", "@check"});
    append(argv, request.words());
    return argv;
  }

  void read_report(Probe& probe, const HostReport& launcher) {
    if (probe.answer().empty()) return add_silence(probe);
    if (const std::string version = probe.answer().text("version"); version != POSEIDON_VERSION) {
      return add_problem(probe.host(), fmt::format("has Poseidon {}, but the launcher has " POSEIDON_VERSION
                                                   "; install the same version on every host",
                                                   version));
    }
    probe.report = HostReport::from(probe.answer());
    const std::string& mpi = probe.report.mpi;
    if (!mpi.empty() && !launcher.mpi.empty() && mpi != launcher.mpi) {
      add_problem(probe.host(),
                  fmt::format("has Open MPI {}, but the launcher has {}; install the same version on every host", mpi,
                              launcher.mpi));
    }
    for (const std::string& problem : probe.report.problems) add_problem(probe.host(), problem);
  }

  /// The launcher's copy counts even if no worker runs there, since that is the one that its user edits.
  void compare_hosts(std::vector<Probe*> probes) {
    std::erase_if(probes, [](const Probe* probe) { return probe->report.hostname.empty(); });
    for (const Probe* probe : probes) {
      const std::string problem = likeness_.compare_code(probe->report.hostname, probe->report.code);
      if (!problem.empty()) add_problem(probe->host(), problem);
    }
    for (const Probe* probe : probes) {
      if (!duties_.at(probe->host()).contains("worker") || !probe->report.problems.empty()) continue;
      const std::string problem = job_.meeting ? "" : likeness_.find_missing_script(probe->report.code);
      if (!problem.empty()) add_problem(probe->host(), problem);
      compare_variables(*probe);
      cpu_levels_.insert(probe->report.cpu_level);
    }
  }

  void compare_variables(const Probe& probe) {
    Environment variables = library_variables(job_.forwarded);
    variables.insert(probe.report.variables.begin(), probe.report.variables.end());
    variables.insert(job_.defaults.begin(), job_.defaults.end());
    const Words names = likeness_.compare_variables(variables);
    if (names.empty()) return;
    log_.say(fmt::format("warning: {} has its own {}, unlike the first worker's host; -x gives all workers one value",
                         job_.meeting ? probe.host() : probe.report.hostname, some_of(names)));
  }

  /// mpirun would start two daemons on a host with two names, and take two hosts with one name for neighbours.
  void identify(const Probe& probe) {
    names_[probe.host()] = probe.host();
    if (probe.report.mpi.empty()) return;
    const auto& [name, report] =
        by_hostname_.try_emplace(probe.report.hostname, probe.host(), probe.report).first->second;
    if (!job_.meeting) names_[probe.host()] = name;  // Each task runs its own rank.
    if (job_.login.by == Login::By::slurm && name == this_host && name != probe.host()) job_.hostname = probe.host();
    const std::string& own = job_.hostname;
    if (job_.login.by == Login::By::ssh && name == probe.host() &&
        (name == own || name == own.substr(0, own.find('.'))) && name != this_host) {
      add_problem(name,
                  fmt::format("is another machine, but Open MPI would take that name for this one, {}; list it by "
                              "its address, or rename this one",
                              own));
    }
    if (report.is_same_host(probe.report) || name == probe.host()) return;
    add_problem(probe.host(),
                fmt::format("has the same hostname as {}, {}; give each host its own with `hostnamectl set-hostname`",
                            name == this_host ? "the launcher's host" : name, shell_quote(report.hostname)));
  }

  void choose_addresses(const std::vector<Probe*>& probes) {
    probes[0]->report.login_ip = probes[1]->report.launcher_ip;
    std::vector<HostReport> reports;
    for (const Probe* probe : probes) reports.push_back(probe->report);
    for (Probe* probe : probes) {
      const std::set<std::string>& duties = duties_.at(probe->host());
      // A host without ranks needs some way to the others, but not the fast one.
      const bool bound = duties.contains("worker") || duties.contains("server") ||
                         address_on(probe->report.addresses, job_.config.network);
      try {
        probe->address = choose_address(probe->report, reports, bound ? job_.config.network : Words());
      } catch (const Error& error) {
        add_problem(probe->host(), error.what());
        continue;
      }
      log_.note(fmt::format("{} is {}, and uses {}", probe->host(), probe->report.hostname, probe->address.text()));
      if (!probe->report.mpi.empty()) subnets_.insert(probe->address.subnet());
      if (probe->host() == job_.cluster.master && !job_.has_master_ip) job_.master.host = probe->address.ip;
      if (probe->host() == this_host && spans_hosts_) job_.launcher.host = probe->address.ip;
    }
  }

  /// Each host calls the launcher, as its daemon will, and the next host, as its ranks will.
  void check_reach(const std::vector<Probe*>& probes) {
    for (const Probe* probe : probes) probe->tell({{"listen", probe->address.ip}});
    await_answers(probes);
    for (Probe* probe : probes) {
      if (probe->answer().empty()) add_silence(*probe);
      probe->port = static_cast<int>(probe->answer().number("port"));
    }
    throw_problems();

    std::map<std::string, std::string> targets;
    for (std::size_t at = 0; at < probes.size(); ++at) {
      Fields request;
      for (const Probe* target : {probes.front(), probes[(at + 1) % probes.size()]}) {
        const std::string address = Endpoint{target->address.ip, target->port}.address();
        targets[address] = fmt::format("{} at {}", target->report.hostname, target->address.ip);
        request.add("reach", address);
      }
      probes[at]->tell(request);
    }
    await_answers(probes);
    for (Probe* probe : probes) {
      if (probe->answer().empty()) add_silence(*probe);
      if (!probe->answer().has("unreached")) continue;
      add_problem(probe->host(),
                  fmt::format("cannot reach {} ({}). The hosts need a common network, with all TCP ports open "
                              "between them; name it in 'network', or open the firewall",
                              targets[probe->answer().text("unreached")], probe->answer().text("why")));
    }
  }

  void add_problem(const std::string& host, const std::string& problem) {
    problems_.push_back(fmt::format("{}: {}", host == this_host ? own_hostname() + " (this host)" : host, problem));
  }

  void add_silence(Probe& probe) {
    add_problem(probe.host(), probe.explain_silence());
    if (probe.host() != this_host) silent_.push_back(probe.host());
  }

  void throw_problems() const {
    if (problems_.empty()) return;
    const std::string text = "the job was not started:\n  " + join(problems_, "\n  ");
    if (silent_.empty()) throw Error(text);
    throw SilentHosts(text, silent_);
  }

  Job& job_;
  const Environment& environment_;
  const RunLog& log_;
  bool spans_hosts_;
  std::map<std::string, std::set<std::string>> duties_;
  std::map<std::string, std::pair<std::string, HostReport>> by_hostname_;
  std::map<std::string, std::string> names_;  ///< From each name in the cluster to the host's first.
  std::set<std::string> subnets_;
  std::set<std::string> cpu_levels_;
  Likeness likeness_;
  Words problems_;
  Words silent_;
};

}  // namespace

void preflight(Job& job, const Environment& environment, const RunLog& log) { Preflight(job, environment, log).run(); }

}  // namespace poseidon::launcher

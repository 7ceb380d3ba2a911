#include "launcher/preflight/preflight.h"

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "launcher/net/remote_command.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/host_report.h"

namespace poseidon::launcher {
namespace {

/// Each takes an ssh process and four descriptors.
constexpr std::size_t hosts_at_once = 128;

struct Host : RemoteCommand {
  using RemoteCommand::RemoteCommand;
  HostReport report;
  Address address;
  int port = 0;  ///< At which it listens, for the others to try.
};

void await_answers(const std::vector<Host*>& hosts) {
  RemoteCommand::await_answers(std::vector<RemoteCommand*>(hosts.begin(), hosts.end()));
}

class Preflight {
 public:
  Preflight(JobSpec& job, const Environment& environment, const RunLog& log)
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

    for (Node& node : job_.cluster.ranks) node.first_name = std::exchange(node.host, names_.at(node.host));
    job_.cluster.master = names_.at(job_.cluster.master);
    job_.subnets.assign(subnets_.begin(), subnets_.end());
    if (cpu_levels_.size() > 1 &&
        job_.forwarded.try_emplace(cpu_level_variable, cpu_levels.at(*cpu_levels_.begin())).second) {
      log_.note(fmt::format("the workers' CPUs differ, so all get {}={}", cpu_level_variable,
                            job_.forwarded.at(cpu_level_variable)));
    }
  }

 private:
  /// This host takes part in every batch, as its first.
  void check(std::span<const std::string> far) {
    std::list<Host> hosts;
    std::vector<Host*> all{&ask(this_host, hosts)};
    for (const std::string& name : far) all.push_back(&ask(name, hosts));
    await_answers(all);
    for (Host& host : hosts) read_report(host, hosts.front().report);
    compare_hosts(all);
    throw_problems();

    job_.mpi = hosts.front().report.mpi;
    for (const Host& host : hosts) identify(host);
    if (!far.empty() && (spans_hosts_ || !job_.rendezvous)) choose_addresses(all);
    throw_problems();
    if (const auto chief = std::ranges::find(all, job_.cluster.chiefs_host(), &Host::listed_name); chief != all.end()) {
      job_.torch_store = {spans_hosts_ ? (*chief)->address.ip : job_.torch_store.host, (*chief)->report.free_port};
    }
    std::erase_if(all, [&](const Host* host) { return host->report.mpi.empty(); });
    if (spans_hosts_) check_reach(all);
    throw_problems();
  }

  Host& ask(const std::string& name, std::list<Host>& hosts) const {
    Words argv{"psd_run", "@preflight"};
    argv.insert(argv.end(), duties_.at(name).begin(), duties_.at(name).end());
    Host& host = hosts.emplace_back(job_.login, name, job_.own_program(argv), environment_);
    Json request{{"workload", job_.workload}};
    if (job_.forwarded.contains("PYTHONPATH")) request["python_path"] = job_.forwarded.at("PYTHONPATH");
    host.send(request);
    return host;
  }

  void read_report(Host& host, const HostReport& launcher) {
    if (host.answer().empty()) return add_silence(host);
    if (const std::string version = host.answer().at("version"); version != POSEIDON_VERSION) {
      return add_problem(host.listed_name(), fmt::format("has Poseidon {}, but the launcher has " POSEIDON_VERSION
                                                         "; install the same version on every host",
                                                         version));
    }
    host.report = host.answer();
    const std::string& mpi = host.report.mpi;
    if (!mpi.empty() && !launcher.mpi.empty() && mpi != launcher.mpi) {
      add_problem(host.listed_name(),
                  fmt::format("has Open MPI {}, but the launcher has {}; install the same version on every host", mpi,
                              launcher.mpi));
    }
    for (const std::string& problem : host.report.problems) add_problem(host.listed_name(), problem);
  }

  /// The launcher's copy counts even if no worker runs there, since that is the one that its user edits.
  void compare_hosts(std::vector<Host*> hosts) {
    std::erase_if(hosts, [](const Host* host) { return host->report.hostname.empty(); });
    for (const Host* host : hosts) {
      add_codes_problem(*host, comparison_.compare_code(host->report.hostname, host->report.code));
    }
    for (const Host* host : hosts) {
      if (!duties_.at(host->listed_name()).contains("worker") || !host->report.problems.empty()) continue;
      if (!job_.rendezvous) add_codes_problem(*host, comparison_.find_missing_script(host->report.code));
      compare_variables(*host);
      cpu_levels_.insert(host->report.cpu_level);
    }
  }

  void compare_variables(const Host& host) {
    Environment variables = library_variables(job_.forwarded);
    variables.insert(host.report.variables.begin(), host.report.variables.end());
    variables.insert(job_.defaults.begin(), job_.defaults.end());
    const Words names = comparison_.compare_variables(variables);
    if (names.empty()) return;
    log_.say(fmt::format("warning: {} has its own {}, unlike the first worker's host; -x gives all workers one value",
                         job_.rendezvous ? host.listed_name() : host.report.hostname, some_of(names)));
  }

  /// mpirun would start two daemons on a host with two names, and take two hosts with one name for neighbours.
  void identify(const Host& host) {
    names_[host.listed_name()] = host.listed_name();
    if (host.report.mpi.empty()) return;
    const auto& [name, report] =
        by_hostname_.try_emplace(host.report.hostname, host.listed_name(), host.report).first->second;
    if (!job_.rendezvous) names_[host.listed_name()] = name;  // Each task runs its own rank.
    if (job_.login.by == Login::By::slurm && name == this_host && name != host.listed_name())
      job_.hostname = host.listed_name();
    const std::string& own = job_.hostname;
    if (job_.login.by == Login::By::ssh && name == host.listed_name() &&
        (name == own || name == own.substr(0, own.find('.'))) && name != this_host) {
      add_problem(name,
                  fmt::format("is another machine, but Open MPI would take that name for this one, {}; list it by "
                              "its address, or rename this one",
                              own));
    }
    if (report.is_same_host(host.report) || name == host.listed_name()) return;
    add_problem(host.listed_name(),
                fmt::format("has the same hostname as {}, {}; give each host its own with `hostnamectl set-hostname`",
                            name == this_host ? "the launcher's host" : name, shell_quote(report.hostname)));
  }

  void choose_addresses(const std::vector<Host*>& hosts) {
    hosts[0]->report.login_ip = hosts[1]->report.launcher_ip;
    std::vector<HostReport> reports;
    for (const Host* host : hosts) reports.push_back(host->report);
    for (Host* host : hosts) {
      const std::set<std::string>& duties = duties_.at(host->listed_name());
      // A host without ranks needs some way to the others, but not the fast one.
      const bool bound = duties.contains("worker") || duties.contains("server") ||
                         address_on(host->report.addresses, job_.config.network);
      try {
        host->address = choose_address(host->report, reports, bound ? job_.config.network : Words());
      } catch (const Error& error) {
        add_problem(host->listed_name(), error.what());
        continue;
      }
      log_.note(fmt::format("{} is {}, and uses {}", host->listed_name(), host->report.hostname, host->address.text()));
      if (!host->report.mpi.empty()) note_network(*host);
      if (host->listed_name() == job_.cluster.master && !job_.has_master_ip) job_.master.host = host->address.ip;
      if (host->listed_name() == this_host && spans_hosts_) job_.launcher.host = host->address.ip;
    }
  }

  void note_network(const Host& host) {
    subnets_.insert(host.address.subnet());
    job_.interfaces.insert(host.address.interface);
  }

  /// Each host calls the launcher, as its daemon will, and the next host, as its ranks will.
  void check_reach(const std::vector<Host*>& hosts) {
    for (Host* host : hosts) host->send({{"listen", host->address.ip}});
    await_answers(hosts);
    for (Host* host : hosts) {
      if (host->answer().empty()) add_silence(*host);
      host->port = host->answer().value("port", 0);
    }
    throw_problems();

    std::map<std::string, std::string> targets;
    for (std::size_t at = 0; at < hosts.size(); ++at) {
      Json request;
      for (const Host* target : {hosts.front(), hosts[(at + 1) % hosts.size()]}) {
        const Endpoint address{target->address.ip, target->port};
        targets[address.address()] = fmt::format("{} at {}", target->report.hostname, target->address.ip);
        request["reach"].push_back(address);
      }
      hosts[at]->send(request);
    }
    await_answers(hosts);
    for (Host* host : hosts) {
      if (host->answer().empty()) add_silence(*host);
      if (!host->answer().contains("unreached")) continue;
      add_problem(host->listed_name(),
                  fmt::format("cannot reach {} ({}). The hosts need a common network, with all TCP ports open "
                              "between them; name it in 'network', or open the firewall",
                              targets[host->answer().value("unreached", "")], host->answer().value("why", "")));
    }
  }

  void add_problem(const std::string& host, const std::string& problem) {
    if (!problem.empty()) problems_.push_back({host, problem});
  }

  void add_codes_problem(const Host& host, const std::string& problem) {
    if (problem.empty()) return;
    const char* const advice = job_.rendezvous    ? ""
                               : job_.config.ship ? ", since --ship has left it out"
                                                  : ", or pass --ship";
    add_problem(host.listed_name(), problem + advice);
  }

  void add_silence(Host& host) {
    problems_.push_back({host.listed_name(), host.explain_silence(), host.listed_name() != this_host});
  }

  void throw_problems() const {
    if (!problems_.empty()) throw UnfitHosts(problems_);
  }

  JobSpec& job_;
  const Environment& environment_;
  const RunLog& log_;
  bool spans_hosts_;
  std::map<std::string, std::set<std::string>> duties_;
  std::map<std::string, std::pair<std::string, HostReport>> by_hostname_;
  std::map<std::string, std::string> names_;  ///< From each name in the cluster to the host's first.
  std::set<std::string> subnets_;
  std::set<std::ptrdiff_t> cpu_levels_;
  HostComparison comparison_;
  std::vector<HostProblem> problems_;
};

std::string list_problems(const std::vector<HostProblem>& problems) {
  std::string list = "the job was not started:";
  for (const auto& [host, text, is_silence] : problems)
    list += fmt::format("\n  {}: {}", host == this_host ? own_hostname() + " (this host)" : host, text);
  return list;
}

}  // namespace

UnfitHosts::UnfitHosts(std::vector<HostProblem> found) : Error(list_problems(found)), problems(std::move(found)) {}

JobSpec preflight(JobSpec job, const Environment& environment, const RunLog& log) {
  Preflight(job, environment, log).run();
  return job;
}

}  // namespace poseidon::launcher

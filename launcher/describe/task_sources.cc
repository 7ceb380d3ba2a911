// The ways to tell a task of its job. Each throws Error with its source and the cause.
#include <fmt/core.h>

#include <filesystem>
#include <map>

#include "core/settings/config_file.h"
#include "launcher/describe/sources.h"
#include "launcher/net/network.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

/// As TensorFlow describes a job: each type's addresses, and which task this is.
struct ClusterSpec {
  std::map<std::string, Words> addresses;
  std::string type;
  std::int64_t index = 0;
};

Endpoint endpoint_of(std::string_view entry) {
  const std::string text(trim(entry));
  try {
    return Endpoint::parse(parse_address({.text = text.starts_with("tcp://") ? text : "tcp://" + text}));
  } catch (const Error&) {
    throw Error(fmt::format("{} is not HOST:PORT", excerpt(entry)));
  }
}

bool are_here(const Words& hosts) {
  return own_names_among(hosts, 0).size() == std::set(hosts.begin(), hosts.end()).size();
}

void check_types(ClusterSpec& spec) {
  std::erase_if(spec.addresses, [](const auto& entry) { return entry.second.empty(); });
  Words types{spec.type};
  for (const auto& entry : spec.addresses) types.push_back(entry.first);
  for (const std::string& type : types) {
    if (type == "chief" || type == "master" || type == "worker" || type == "ps" || type == "evaluator") continue;
    throw Error(fmt::format("{} is no type of task; there are chief, master, worker, ps and evaluator", excerpt(type)));
  }
  const std::size_t chiefs = spec.addresses["chief"].size() + spec.addresses["master"].size();
  if (chiefs > 1) throw Error(fmt::format("it lists {} tasks as chief or master, and a job has one", chiefs));
  if (chiefs + spec.addresses["worker"].size() == 0) throw Error("it lists no worker");
}

std::optional<Rendezvous> rendezvous_of(ClusterSpec spec) {
  check_types(spec);
  if (spec.type == "evaluator") return std::nullopt;
  const Words& mine = spec.addresses[spec.type];
  if (spec.index < 0 || spec.index >= std::ssize(mine)) {
    throw Error(fmt::format("this task is {} {}, but the cluster has {} of that type, counted from 0", spec.type,
                            spec.index, mine.size()));
  }
  Rendezvous rendezvous;
  Words hosts;
  for (const std::string type : {"chief", "master", "worker", "ps"}) {
    const Words& entries = spec.addresses[type];
    if (type == spec.type) rendezvous.me = rendezvous.tasks.size() + spec.index;
    for (std::size_t index = 0; index < entries.size(); ++index) {
      const Endpoint endpoint = endpoint_of(entries[index]);
      if (!rendezvous.address) rendezvous.address = endpoint;
      hosts.push_back(endpoint.host);
      rendezvous.tasks.push_back(fmt::format("{} {}", type, index));
      rendezvous.roles.push_back(type == "ps" ? Role::server : Role::worker);
    }
  }
  rendezvous.is_local = are_here(hosts);
  return rendezvous;
}

ClusterSpec parse_tf_config(const std::string& text) try {
  const Json json = Json::parse(text);
  for (const char* path : {"/cluster", "/task/type"}) {
    if (!json.contains(Json::json_pointer(path))) throw Error(fmt::format("it has no \"{}\"", path + 1));
  }
  const Json index = json["task"].value("index", Json(0));
  const std::optional<std::int64_t> number = to_integer(index.is_string() ? index.get<std::string>() : index.dump());
  if (!number) throw Error(fmt::format("the task's index is {}, which is no whole number", excerpt(index.dump())));
  ClusterSpec spec{{}, lowercase(json["task"]["type"].get<std::string>()), *number};
  for (const auto& [type, entries] : json["cluster"].items()) {
    if (!entries.is_array()) throw Error(fmt::format("{} must list all its tasks' addresses", excerpt(type)));
    spec.addresses[lowercase(type)] = entries.get<Words>();
  }
  return spec;
} catch (const Json::exception& error) {
  const std::string_view what = error.what();
  throw Error(std::string(what.substr(what.find(' ') + 1)));
}

Rendezvous counted_rendezvous(const TaskFlags& flags, const Config& config, RoleHint hint,
                              const Environment& environment) {
  if (!flags.tasks || !flags.task_index || flags.meet.empty())
    throw Error("--tasks, --task_index and --meet go together");
  if (*flags.task_index >= *flags.tasks) {
    throw Error(
        fmt::format("--task_index is {}, but there are {} tasks, counted from 0", *flags.task_index, *flags.tasks));
  }
  Rendezvous rendezvous{{},
                        assign_roles(config, Words(*flags.tasks), std::vector(*flags.tasks, hint)),
                        static_cast<std::size_t>(*flags.task_index)};
  for (int task = 0; task < *flags.tasks; ++task) rendezvous.tasks.push_back(fmt::format("task {}", task));
  if (flags.meet.starts_with("tcp://")) {
    rendezvous.address = endpoint_of(flags.meet);
    rendezvous.is_local = Address{"", rendezvous.address->host}.is_loopback() || rendezvous.address->host == this_host;
  } else {
    rendezvous.folder = std::filesystem::absolute(flags.meet);
    rendezvous.is_local = !environment.contains("_CONDOR_JOB_AD");
  }
  if (flags.workers) rendezvous.node_workers = {{rendezvous.me, *flags.workers}};
  rendezvous.takes_any_index = flags.takes_any_index;
  if (flags.takes_any_index && !rendezvous.address) throw Error("--task_index any needs --meet tcp://HOST:PORT");
  if (flags.takes_any_index && std::ranges::count(rendezvous.roles, Role::server) > 0)
    throw Error("--task_index any is for a job without servers; give each task its index");
  return rendezvous;
}

}  // namespace

std::optional<Rendezvous> read_rendezvous(const TaskFlags& flags, const Config& config, RoleHint hint,
                                          const Environment& environment) {
  if (int{!flags.tf_config.empty()} + int{flags.has_lists()} + int{flags.has_count()} > 1) {
    throw Error("describe the tasks in one way: by --tf_config, by --worker_hosts, or by --tasks");
  }
  if (flags.has_count() || (flags.task_index && !flags.has_lists()))
    return counted_rendezvous(flags, config, hint, environment);
  const std::string text =
      flags.tf_config.empty() ? value_of(environment, "TF_CONFIG") : read_text_file(flags.tf_config);
  try {
    if (!flags.has_lists()) return rendezvous_of(parse_tf_config(text));
    if (flags.job_name.empty()) throw Error("--job_name is missing");
    return rendezvous_of({{{"ps", split(flags.ps_hosts, ',')}, {"worker", split(flags.worker_hosts, ',')}},
                          lowercase(flags.job_name),
                          flags.task_index.value_or(0)});
  } catch (const Error& error) {
    const std::string source = flags.has_lists()         ? "--worker_hosts"
                               : flags.tf_config.empty() ? "TF_CONFIG"
                                                         : flags.tf_config;
    throw Error(fmt::format("{}: {}", source, error.what()));
  }
}

}  // namespace poseidon::launcher

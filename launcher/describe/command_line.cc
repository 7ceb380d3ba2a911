#include "launcher/describe/command_line.h"

#include <fmt/core.h>
#include <wordexp.h>

#include <CLI/CLI.hpp>

#include <algorithm>
#include <map>

#include "core/settings/config_value.h"
#include "launcher/job/cluster.h"

namespace poseidon::launcher {
namespace {

constexpr const char* description = R"(Starts a Poseidon job on a cluster, and says how it ended.

  psd_run -c config.json -o logs "python train.py"    appends --distributed, --master_address and --client_id
  psd_run -c config.json -o logs -- python train.py   runs exactly as typed
  psd_run -c config.json                              runs the config's command, or psd_worker
  psd_run -c config.json --ship -- python train.py    copies this folder to the hosts first
  psd_run -n 2 -- python train.py                     two workers on this host
  psd_run -n 2 --replace_ddp -- python train.py       for a script that uses PyTorch's DDP, unchanged
  psd_run -- python train.py                          inside Slurm, or with TF_CONFIG set
  psd_run --status                                    how the running job is doing
  psd_run --add_host 10.0.0.13                        takes a host into the running job
)";

constexpr const char* example = R"(A config.json:
  {"worker_nodes": ["10.0.0.11", "10.0.0.12"], "server_nodes": ["10.0.0.11", "10.0.0.12"],
   "username": "ubuntu", "pem_file": "key.pem", "virtualenv": "/home/ubuntu/venv"})";

/// Under both spellings: --dry_run and --dry-run.
std::string flag_names(std::string_view name) {
  std::string dashed(name);
  std::ranges::replace(dashed, '_', '-');
  return dashed == name ? "--" + dashed : fmt::format("--{},--{}", name, dashed);
}

Words shell_words(const std::string& text) {
  wordexp_t expanded{};
  if (wordexp(text.c_str(), &expanded, WRDE_NOCMD) != 0) {
    throw Error(
        fmt::format("--mpirun_args: {} has an open quote, or one of |&;<>(){{}}` outside quotes", excerpt(text)));
  }
  Words words(expanded.we_wordv, expanded.we_wordv + expanded.we_wordc);
  wordfree(&expanded);
  return words;
}

int whole_number(std::string_view flag, const std::string& text, int least, int most) {
  const std::int64_t number = to_integer(text).value_or(least - 1);
  if (number < least || number > most) {
    throw Error(fmt::format("{} is {}, but must be a whole number from {} to {}", flag, excerpt(text), least, most));
  }
  return static_cast<int>(number);
}

void add_flags(CLI::App& app, CommandLine& line) {
  const auto add = [&](const std::string& names, const char* type, std::string_view help,
                       const std::function<void(const std::string&)>& take) {
    return app.add_option(names)->description(std::string(help))->type_name(type)->each(take);
  };
  const auto setting = [&](std::string_view key) {
    return [&line, name = std::string(key)](const std::string& text) { line.settings[name] = text; };
  };
  add("-c," + flag_names("cluster_config"), "FILE", "The hosts and the settings, as JSON or TOML",
      setting("cluster_config"));
  add("-o,--out", "DIR", "Where the folder of logs goes, on each host (default: the current folder)",
      [&](const std::string& text) { line.out = text; });
  const auto count = [](const char* flag, int least, int most, auto& target) {
    return [=, &target](const std::string& text) { target = whole_number(flag, text, least, most); };
  };
  add("-n", "COUNT", "Run this many workers on this host", count("-n", 1, max_ranks, line.local_workers));
  add(flag_names("max_restarts"), "COUNT",
      fmt::format("Start a job that has failed again, up to so many times (default: {})", Recovery().max_restarts),
      count("--max_restarts", 0, 1'000'000, line.recovery.max_restarts));
  add(flag_names("min_workers"), "COUNT", "Train with the hosts or tasks that are there, if they have so many workers",
      count("--min_workers", 1, max_ranks, line.recovery.min_workers));
  const auto hosts_in = [](const char* flag, Words& hosts) {
    return [=, &hosts](const std::string& text) {
      if (trim(text).empty() || split(text, ',').empty()) throw Error(fmt::format("{} names no host", flag));
      for (const std::string& host : split(text, ',')) hosts.emplace_back(trim(host));
    };
  };
  add(flag_names("add_host"), "HOST,...", "Take hosts into the running job, with a worker for each mention",
      hosts_in("--add_host", line.added_hosts))
      ->take_all();
  add(flag_names("drop_host"), "HOST,...", "Let hosts leave the running job",
      hosts_in("--drop_host", line.dropped_hosts))
      ->take_all();
  add("--grace", "SECONDS",
      fmt::format("The workers' time to stop and save after a signal (default: {})", Recovery().grace_s),
      count("--grace", 0, 1'000'000, line.recovery.grace_s));
  app.add_flag(flag_names("replace_ddp"), line.replaces_ddp,
               "Average the gradients of every DistributedDataParallel that the command builds");
  add("--show", "chief|host|all", "Whose output this terminal gets; `all` puts the rank before each line",
      [&](const std::string& text) {
        const std::map<std::string, Shown> choices{{"chief", Shown::chief}, {"host", Shown::host}, {"all", Shown::all}};
        if (!choices.contains(text))
          throw Error(fmt::format("--show is {}, but must be chief, host or all", excerpt(text)));
        line.shown = choices.at(text);
      });
  const auto text_of = [](std::string& target) { return [&target](const std::string& text) { target = text; }; };
  add("--hostfile", "FILE", "The hosts, as Open MPI lists them", text_of(line.hostfile));
  TaskFlags& task = line.task;
  for (CLI::Option* option :
       {add(flag_names("tf_config"), "FILE", "In place of the variable TF_CONFIG", text_of(task.tf_config)),
        add(flag_names("worker_hosts"), "HOST:PORT,...", "The workers; the first one's port is used",
            text_of(task.worker_hosts)),
        add(flag_names("ps_hosts"), "HOST:PORT,...", "The servers", text_of(task.ps_hosts)),
        add(flag_names("job_name"), "worker|ps", "Which of these lists has this task", text_of(task.job_name)),
        add(flag_names("task_index"), "INDEX", "This task's place, from 0; or `any`, with --meet tcp://HOST:PORT",
            [&task](const std::string& text) {
              task.takes_any_index = text == "any";
              task.task_index = task.takes_any_index ? 0 : whole_number("--task_index", text, 0, max_ranks);
            }),
        add(flag_names("task_workers"), "COUNT", "The workers of this task, if it is a whole node as under torchrun",
            count("--task_workers", 1, max_ranks, task.workers)),
        add("--tasks", "COUNT", "In place of lists: how many tasks there are",
            count("--tasks", 1, max_ranks, task.tasks)),
        add("--meet", "DIR|tcp://HOST:PORT", "Where they find the chief: a shared folder, or its address",
            text_of(task.meet))}) {
    option->group("Tasks that start separately");
  }
  add("-x", "NAME[=VALUE]|PATTERN", "Give the ranks this variable too, or all that match, as 'MY_*'",
      [&](const std::string& text) { line.variables.push_back(text); })
      ->take_all();
  add(flag_names("mpirun_args"), "TEXT", "More options for mpirun, in quotes", [&](const std::string& text) {
    append(line.mpirun_args, shell_words(text));
  })->take_all();
  app.add_flag("--dry-run,--dry_run", line.dry_run, "Print the hostfile and the mpirun command, and start nothing");
  app.add_flag("--status{table}", line.status_format,
               "Print the running job's nodes; also --status=json and --status=prometheus. --status=token prints a "
               "token that can only read these")
      ->check(CLI::IsMember({"table", "json", "prometheus", "token"}));
  add("cmd", "", "The workers' command, as one line for the shell", setting("command"));
  for (const SettingKey& key : setting_keys()) {
    if (key.name == "ship") {  // It takes no word after it, which may be the quoted command.
      app.add_flag("--ship{true}")->description(std::string(key.help))->each(setting(key.name));
    } else if (key.name != "cluster_config") {
      add(flag_names(key.name), "VALUE", key.help, setting(key.name))->group("Settings");
    }
  }
}

}  // namespace

CommandLine parse_command_line(Words arguments) {
  CommandLine line;
  if (const auto dashes = std::ranges::find(arguments, "--"); dashes != arguments.end()) {
    line.command.assign(dashes + 1, arguments.end());
    arguments.erase(dashes, arguments.end());
    if (line.command.empty()) throw Error("there is no command after --");
  }
  CLI::App app(description, "psd_run");
  app.set_version_flag("--version", "psd_run " POSEIDON_VERSION);
  app.footer(example);
  add_flags(app, line);
  try {
    app.parse(Words(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    line.answer = app.help();
  } catch (const CLI::CallForVersion& version) {
    line.answer = fmt::format("{}\n", version.what());
  } catch (const CLI::ExtrasError&) {
    throw Error(fmt::format(
        "unknown argument {}. Put the workers' command after --. -h lists the flags, and psd_torchrun takes torchrun's",
        excerpt(app.remaining().front())));
  } catch (const CLI::Error& error) {
    throw Error(error.what());
  }
  const int aims = int{!line.added_hosts.empty()} + int{!line.dropped_hosts.empty()};
  const bool has_other_aim =
      !line.status_format.empty() || !line.command.empty() || app.count("cmd") > 0 || line.dry_run;
  if (aims > 0 && aims + int{has_other_aim} > 1) {
    throw Error("--add_host and --drop_host are for a job that is running, and each goes alone");
  }
  if (app.count("cmd") > 0 && (!line.command.empty() || app.count("--command") > 0)) {
    throw Error("there are two commands; give one, in quotes or after --");
  }
  return line;
}

}  // namespace poseidon::launcher

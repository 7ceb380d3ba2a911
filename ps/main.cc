// ps_server: a server rank, for jobs whose workers are another program.
#include <poseidon/poseidon.h>

#include <CLI/CLI.hpp>

int main(int argc, char** argv) {
  CLI::App app("A parameter server for a Poseidon job. It takes its settings from the POSEIDON_* variables.");
  poseidon::Settings settings;
  app.add_option_function<std::string>(
      "-c,--cluster_config,--cluster-config", [&](const std::string& path) { settings["cluster_config"] = path; },
      "The file of settings that the workers read");
  CLI11_PARSE(app, argc, argv);
  return poseidon::run(settings, [](poseidon::Session& /*session*/) {
    throw poseidon::Error("ps_server was started on a worker's rank; list the ranks that serve in the setting 'roles'");
  });
}

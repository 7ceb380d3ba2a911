// ps_server: a server rank, for jobs whose workers are another program.
#include <mpi.h>
#include <poseidon/poseidon.h>

#include <CLI/CLI.hpp>

#include <array>

namespace {

/// Names the MPI that this host loads, as in "Open MPI v4.1.4". psd_run compares that among the hosts.
std::string version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string library = text.data();
  return "ps_server " POSEIDON_VERSION " with " + library.substr(0, library.find_first_of(",\n"));
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("A parameter server for a Poseidon job. It takes the workers' settings.");
  app.set_version_flag("--version", version);
  poseidon::Settings settings;
  app.add_option_function<std::string>(
      "-c,--cluster_config,--cluster-config", [&](const std::string& path) { settings["cluster_config"] = path; },
      "The file of settings that says which ranks serve");
  CLI11_PARSE(app, argc, argv);
  return poseidon::run(settings, nullptr);
}

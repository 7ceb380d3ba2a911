// psd_predict: the plan and the scaling curve for a cluster that need not exist.
#include <CLI/CLI.hpp>

#include <cmath>
#include <iostream>

#include "core/base/log.h"
#include "predict/predict.h"

int main(int argc, char** argv) try {
  using namespace poseidon;
  std::string path;
  int hosts = 2;
  double gbit = 0;
  double latency_ms = 0.1;
  std::string compression = "off";
  bool as_json = false;
  CLI::App app("Predicts a model's plan and step time on a cluster, from a trace of a few steps on one machine.");
  app.set_version_flag("--version", "psd_predict " POSEIDON_VERSION);
  app.add_option("FILE", path, "What the setting 'trace' wrote, or a profile")->required();
  app.add_option("--gbit", gbit, "Each host's link, in Gbit/s")->required()->check(CLI::Range(1e-3, 1e4));
  app.add_option("--hosts", hosts, "For the plan; each has a worker and a server")
      ->check(CLI::Range(1, most_predicted_hosts))
      ->capture_default_str();
  app.add_option("--latency_ms,--latency-ms", latency_ms, "From one host to another")
      ->check(CLI::Range(0.0, 1e4))
      ->capture_default_str();
  app.add_option("--compression", compression, "As the setting: off, auto, or a ratio")->capture_default_str();
  app.add_flag("--json", as_json, "Print JSON");
  try {
    app.parse(argc, argv);
    if (std::isnan(gbit + latency_ms)) throw CLI::ValidationError("--gbit and --latency_ms must be numbers");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  const Config config = load_config({{"compression", compression}}, {});
  Profile profile = read_profile(path);
  profile.rates.link_bytes_per_s = gbit * 1e9 / 8;
  profile.rates.latency_s = latency_ms / 1e3;
  std::cout << (as_json ? answer_as_json(profile, hosts, config) : answer_as_text(profile, hosts, config));
  return 0;
} catch (const std::exception& error) {
  poseidon::log_line(std::string("error: ") + error.what());
  return 2;
}

#include "worker/train.h"

#include <omp.h>
#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>
#include <zlib.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "worker/base/fail.h"

namespace worker {
namespace {

using Json = nlohmann::ordered_json;
using poseidon::OutputFile;

std::vector<std::int64_t> from_every_worker(poseidon::Session& session, std::int64_t mine) {
  std::vector<std::int64_t> all(session.size());
  session.allgather({&mine, {1}}, {all.data(), {session.size()}});
  return all;
}

/// Workers that may run on the same cores of one host share them.
void choose_threads(poseidon::Session& session) {
  utsname host{};
  cpu_set_t cores{};
  uname(&host);
  sched_getaffinity(0, sizeof(cores), &cores);
  const std::string place = host.nodename + std::string(reinterpret_cast<const char*>(&cores), sizeof(cores));
  const auto mine = static_cast<std::int64_t>(std::hash<std::string>()(place));
  const auto sharers = static_cast<int>(std::ranges::count(from_every_worker(session, mine), mine));
  if (std::getenv("OMP_NUM_THREADS") == nullptr) omp_set_num_threads(std::max(1, omp_get_num_procs() / sharers));
}

std::optional<OutputFile> output_on_chief(const poseidon::Session& session, const std::string& flag,
                                          const std::string& path) {
  if (!session.is_chief() || path.empty()) return std::nullopt;
  return OutputFile(path, fmt::format("{} {}: cannot be written", flag, path));
}

poseidon::NamedValues shared_facts(const Options& options, const Architecture& architecture, const Dataset& data) {
  const auto describe = [](const Samples& samples) {
    return fmt::format("{} images of {} x {} x {} with checksum {:08x}", samples.count(), samples.extent.channels,
                       samples.extent.height, samples.extent.width, samples.checksum());
  };
  poseidon::NamedValues facts = shared_flags(options);
  facts.insert(facts.end(), {{"the training set", describe(data.train)}, {"the test set", describe(data.test)}});
  for (std::size_t i = 0; i < architecture.layers.size(); ++i) {
    facts.emplace_back(fmt::format("layer {}", i), fmt::format("'{}'", architecture.layers[i].spec.text));
  }
  return facts;
}

/// Linux grants any allocation, and kills the process without a word once it is used.
void check_memory(const poseidon::Session& session, const Architecture& architecture, std::int64_t batch) {
  // A parameter has a value, a gradient and a velocity; an activation, the first two.
  const std::int64_t floats = 3 * architecture.parameter_count + 2 * batch * architecture.activations_per_sample;
  const double needed_gb = static_cast<double>(floats) * sizeof(float) * session.local_size() / 1e9;
  const double host_gb = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)) / 1e9;
  if (needed_gb > host_gb) {
    fail("training needs {:.1f} GB on this host, which has {:.1f} GB; use a smaller --batch or model", needed_gb,
         host_gb);
  }
}

/// Returns the sums over all workers, and the count of the samples that they have tested.
std::pair<Score, std::int64_t> run_test(poseidon::Session& session, const Samples& samples, Network& network) {
  std::vector<std::uint32_t> all(samples.count());
  std::iota(all.begin(), all.end(), 0U);
  const std::size_t batch = network.images().size() / samples.extent.size();
  std::vector<std::uint8_t> labels;

  Score total;
  std::int64_t tested = 0;
  for (auto left = deal(all, session.rank(), session.size()); !left.empty(); left = left.subspan(labels.size())) {
    samples.gather(left.first(std::min(batch, left.size())), network.images(), labels);
    const Score score = network.evaluate(labels);
    total.loss += score.loss;
    total.correct += score.correct;
    tested += std::ssize(labels);
  }
  session.allreduce({&total.loss, {1}});
  session.allreduce({&total.correct, {1}});
  session.allreduce({&tested, {1}});
  return {total, tested};
}

/// The CRC-32 of the values, in the variables' order.
std::uint32_t checksum(const std::vector<Variable>& variables) {
  uLong sum = 0;
  for (const Variable& variable : variables) {
    sum = crc32_z(sum, reinterpret_cast<const Bytef*>(variable.values.data()), variable.values.span().size_bytes());
  }
  return static_cast<std::uint32_t>(sum);
}

void write_weights(const OutputFile& file, const std::vector<Variable>& variables) {
  poseidon::NamedTensors weights;
  for (const Variable& variable : variables) weights[variable.name] = variable.weights();
  file.write_safetensors(weights);
}

/// A collective. Tests the trained network, and returns what --report writes.
Json test_and_report(poseidon::Session& session, const Options& options, const Samples& test, Network& network,
                     const Ending& ending) {
  const auto [total, tested] = run_test(session, test, network);
  const double loss = total.loss / static_cast<double>(tested);
  const double accuracy = static_cast<double>(total.correct) / static_cast<double>(tested);
  if (!std::isfinite(loss)) diverged("the test loss is", ending.next.step, options);
  if (session.is_chief())
    fmt::print("test accuracy {:.2f}%  loss {:.4f}  on {} images\n", 100 * accuracy, loss, tested);
  std::fflush(stdout);

  Json report = {{"workers", session.size()},
                 {"servers", session.server_count()},
                 {"threads", omp_get_max_threads()},
                 {"compression", session.compression()},
                 {"batch", options.batch},
                 {"steps", ending.next.step},
                 {"median_step_ms", ending.median_step_ms ? Json(*ending.median_step_ms) : Json()},
                 {"test_samples", tested},
                 {"test_accuracy", accuracy},
                 {"test_loss", loss},
                 {"trained_samples", from_every_worker(session, ending.trained_samples)}};
  for (const std::int64_t sum : from_every_worker(session, checksum(network.variables()))) {
    report["checksums"].push_back(fmt::format("{:08x}", sum));
  }
  for (const auto& [layer, bytes_sent] : network.traffic()) {
    report["layers"].push_back({{"name", layer.name},
                                {"scheme", layer.scheme},
                                {"bytes_sent", bytes_sent},
                                {"bytes_per_step", layer.bytes_per_step}});
  }
  return report;
}

}  // namespace

bool train(poseidon::Session& session, const Options& options) {
  const std::optional<OutputFile> weights_file = output_on_chief(session, "--save", options.save);
  const std::optional<OutputFile> report_file = output_on_chief(session, "--report", options.report);
  if (weights_file && report_file && weights_file->path() == report_file->path())
    fail("--save and --report both name {}", options.save);

  const std::vector<LayerSpec> specs = read_model(options.model);
  const Dataset data = read_dataset(options.data);
  const Architecture architecture = fit(specs, data.train.extent);
  data.train.check_labels(architecture.classes());
  data.test.check_labels(architecture.classes());
  session.require_equal("flags or files", shared_facts(options, architecture, data));

  // No worker is ever dealt more than its share of an epoch.
  const int sharers = session.is_asynchronous() ? 1 : session.size();
  const std::int64_t rows = std::min(options.batch, (data.train.count() + sharers - 1) / sharers);
  check_memory(session, architecture, rows);
  choose_threads(session);
  if (session.is_chief()) {
    fmt::print("{}: {} parameters, {} training images, batch {} x {} worker{}\n", options.model,
               architecture.parameter_count, data.train.count(), options.batch, session.size(),
               session.size() == 1 ? "" : "s");
    std::fflush(stdout);
  }
  Network network(architecture, rows, options.seed);
  Checkpoints checkpoints(session, options, architecture, data.train, network);
  network.join(session, checkpoints.start().step);

  const Ending ending = run_steps(session, options, data.train, network, checkpoints);
  if (ending.is_early) {
    checkpoints.save_at_end(ending.next);
    if (session.is_chief()) fmt::print("stopped after step {}, which is saved\n", ending.next.step);
    std::fflush(stdout);
    return false;
  }
  checkpoints.try_to_save_at_end(ending.next);
  Json report = test_and_report(session, options, data.test, network, ending);
  report["combined_batches"] = checkpoints.combined_batches();
  if (weights_file) write_weights(*weights_file, network.variables());
  if (report_file) report_file->write([&](std::ostream& out) { out << report.dump(2) << '\n'; });
  checkpoints.save_at_end(ending.next);  // If it has failed above, the results are safe before it fails the job.
  return true;
}

}  // namespace worker

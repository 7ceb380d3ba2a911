#include "worker/options.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <limits>
#include <string_view>
#include <type_traits>

#include "worker/base/fail.h"

namespace worker {
namespace {

/// In the order of `Schedule`.
constexpr std::array<std::string_view, 3> schedule_names = {"constant", "linear", "cosine"};

/// Declares flags, each under both spellings: --max_steps and --max-steps.
class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  CLI::Option* add(std::string_view name, const std::string& type, const std::string& help,
                   const std::function<void(const std::string&)>& take) {
    std::string dashed(name);
    std::ranges::replace(dashed, '_', '-');
    std::string names = fmt::format("{}--{}", name == "cluster_config" ? "-c," : "", name);
    if (dashed != name) names += ",--" + dashed;
    // The last one counts, so that a launcher can append flags.
    return app_.add_option_function<std::string>(names, take, help)->type_name(type)->take_last();
  }

  void path(std::string_view name, const std::string& type, const std::string& help, std::string& target) {
    add(name, type, help, [name, &target](const std::string& text) {
      if (text.empty()) fail("--{} is empty", name);
      target = text;
    });
  }

  /// CLI11's own conversion would let nan through a range, wrap -1 around, and read 010 as 8.
  template <class Number, class Target>
  void number(std::string_view name, const std::string& help, Number least, Number most, Target& target) {
    constexpr bool whole = std::is_integral_v<Number>;
    add(name, whole ? "N" : "X", help, [=, &target](const std::string& text) {
      Number value{};
      const char* end = text.data() + text.size();
      const auto [stop, error] = std::from_chars(text.data(), end, value);
      const bool in_range = value >= least && value <= most;
      if (error != std::errc() || stop != end || !in_range) {
        fail("--{} is '{}', but must be {} from {} to {}", name, text, whole ? "an integer" : "a number", least, most);
      }
      target = value;
    });
  }

 private:
  CLI::App& app_;
};

void add_training_flags(Flags& flags, Options& options) {
  const auto with_default = [](std::string_view help, const auto& value) {
    return fmt::format("{} (default: {})", help, value);
  };
  flags.path("model", "NAME", with_default("cnn, mlp or a TOML file", options.model), options.model);
  flags.path("data", "DIR", with_default("A folder of IDX or CIFAR-10 files", "Fashion-MNIST"), options.data);
  flags.number<std::int64_t>("batch", with_default("One worker's samples a step", options.batch), 1, 1'000'000,
                             options.batch);
  flags.number("lr", with_default("Learning rate", options.lr), 0.0, 100.0, options.lr);
  flags.number("momentum", with_default("SGD's momentum", options.momentum), 0.0, 0.9999, options.momentum);
  flags.number("weight_decay", with_default("L2 penalty", options.weight_decay), 0.0, 1.0, options.weight_decay);
  flags.add("schedule", "NAME", "constant (the default), or a linear or cosine fall of the rate to 0",
            [&options](const std::string& text) {
              const auto* name = std::ranges::find(schedule_names, text);
              if (name == schedule_names.end())
                fail("--schedule is '{}', but must be constant, linear or cosine", text);
              options.schedule = static_cast<Schedule>(name - schedule_names.begin());
            });
  flags.number<std::int64_t>(
      "epochs", fmt::format("Passes over the data (default: {}, or what --max_steps takes)", default_epochs), 1,
      1'000'000, options.epochs);
  flags.number<std::int64_t>("max_steps", "Stop after this many steps", 0, 1'000'000'000, options.max_steps);
  flags.number<std::uint64_t>("seed", with_default("Decides the first weights and the data's order", options.seed), 0,
                              std::numeric_limits<std::uint64_t>::max(), options.seed);
  flags.path("checkpoint_dir", "DIR", "Save there, and resume from there", options.checkpoint_dir);
  flags.number("checkpoint_seconds", with_default("The time between checkpoints", options.checkpoint_seconds), 0.0, 1e9,
               options.checkpoint_seconds);
  flags.number<std::int64_t>("checkpoint_steps", "The steps between checkpoints, in place of a time", 1, 1'000'000'000,
                             options.checkpoint_steps);
  flags.number<std::int64_t>("checkpoint_keep", with_default("How many checkpoints stay", options.checkpoint_keep), 1,
                             1'000'000'000, options.checkpoint_keep);
  flags.path("save", "FILE", "Write the weights as safetensors", options.save);
  flags.path("report", "FILE", "Write the run's figures as JSON", options.report);
}

}  // namespace

CommandLine parse_command_line(int argc, const char* const* argv) {
  CommandLine line;
  CLI::App app("Trains an image classifier, alone or on every worker of a job: mpirun -np 4 psd_worker", "psd_worker");
  app.set_version_flag("--version", "psd_worker " PSD_WORKER_VERSION);
  Flags flags(app);
  add_training_flags(flags, line.options);
  for (const poseidon::SettingKey& key : poseidon::setting_keys()) {
    const auto take = [&line, name = std::string(key.name)](const std::string& text) { line.settings[name] = text; };
    flags.add(key.name, "VALUE", std::string(key.help), take)->group("Poseidon's settings");
  }

  try {
    app.parse(argc, argv);
    for (const char* flag : {"--checkpoint_seconds", "--checkpoint_steps", "--checkpoint_keep"}) {
      if (app.count(flag) > 0 && line.options.checkpoint_dir.empty()) fail("{} needs --checkpoint_dir", flag);
    }
  } catch (const CLI::CallForHelp&) {
    line.answer = app.help();
  } catch (const CLI::CallForVersion& version) {
    line.answer = fmt::format("{}\n", version.what());
  } catch (const CLI::ExtrasError&) {
    line.error = fmt::format("unknown argument '{}'; --help lists the flags", app.remaining().front());
  } catch (const std::runtime_error& error) {
    line.error = error.what();
  }
  return line;
}

poseidon::NamedValues shared_flags(const Options& options) {
  const auto if_given = [](std::optional<std::int64_t> value) { return value ? fmt::to_string(*value) : "not given"; };
  return {{"--batch", fmt::to_string(options.batch)},
          {"--lr", fmt::to_string(options.lr)},
          {"--momentum", fmt::to_string(options.momentum)},
          {"--weight_decay", fmt::to_string(options.weight_decay)},
          {"--schedule", std::string(schedule_names[static_cast<std::size_t>(options.schedule)])},
          {"--seed", fmt::to_string(options.seed)},
          {"--epochs", if_given(options.epochs)},
          {"--max_steps", if_given(options.max_steps)},
          {"--checkpoint_dir", options.checkpoint_dir.empty() ? "not given" : "given"}};
}

}  // namespace worker

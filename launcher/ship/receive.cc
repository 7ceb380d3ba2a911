// A host's side of --ship.
#include <fmt/core.h>
#include <poseidon/error.h>
#include <unistd.h>

#include <array>

#include "core/base/clock.h"
#include "launcher/os/process.h"
#include "launcher/ship/host_folder.h"
#include "launcher/ship/ship.h"

namespace poseidon::launcher {
namespace {

class Receiver {
 public:
  void run() {
    tell({{"alive", true}});
    const Json header = next_message();
    if (header.value("version", "") != POSEIDON_VERSION) {
      throw Error(fmt::format("has Poseidon " POSEIDON_VERSION
                              ", but the launcher has {}; install the same version on every host",
                              header.value("version", "another")));
    }
    patience_s_ = std::max(patience_s_, header.at("timeout_s").get<double>());
    std::vector<Json> entries;
    for (Json entry; !(entry = next_message()).contains("end");) entries.push_back(std::move(entry));

    const std::filesystem::path root = header.at("folder").get<std::string>();
    if (!header.contains("marker")) {
      const auto unpack_into = [&](const std::filesystem::path& staging) { unpack(staging); };
      deliver(root, {Json(entries), header.at("mode"), header.at("stall_timeout_s"), unpack_into}, pulse_);
      return tell({{"end", true}});
    }
    if (kind_at(root, header.at("marker")) == Version::Kind::file) return tell({{"end", true}, {"is_shared", true}});
    Words paths;
    for (const Json& entry : entries) paths.push_back(entry.at("path"));
    for (const auto& [path, found] : survey_folder(root, paths, pulse_)) tell({{"path", path}, {"found", found}});
    tell({{"end", true}});
  }

 private:
  void tell(const Json& message) {
    if (!write_all(STDOUT_FILENO, to_line(message))) throw Error("the launcher has gone");
    told_at_ = Clock::now();
  }

  /// Empty at the end of the input.
  std::string next_piece() {
    std::string piece;
    while (piece.empty() && !input_.ended()) {
      if (!wait_readable(input_.descriptor(), patience_s_)) throw Error("nothing more has come from the launcher");
      piece = input_.take();
    }
    pulse_();
    return piece;
  }

  Json next_message() {
    while (unread_.find('\n') == std::string::npos) {
      const std::string piece = next_piece();
      if (piece.empty()) throw Error("the login did not pass on all of its standard input");
      unread_ += piece;
    }
    const std::size_t size = unread_.find('\n') + 1;
    Json message = from_line(std::string_view(unread_).substr(0, size));
    unread_.erase(0, size);
    return message;
  }

  /// The files get the time of their arrival, so that Python never takes older bytecode for theirs.
  void unpack(const std::filesystem::path& staging) {
    Environment environment = process_environment();
    environment.erase("TAR_OPTIONS");
    Child tar({"env", "--chdir=" + staging.native(), "tar", "--extract", "--file=-", "--touch", "--no-same-owner",
               "--no-same-permissions"},
              environment);
    std::string errors;
    for (std::string piece = std::move(unread_); write_all(tar.input.get(), piece) && !input_.ended();) {
      errors += tar.errors.take();
      piece = next_piece();
    }
    tar.input = {};
    for (const auto start = Clock::now(); !tar.exit(); pulse_()) {
      if (seconds_since(start) > patience_s_) throw Error("tar does not end");
      wait_readable(std::array{tar.descriptor(), tar.errors.descriptor()}, 1);
      errors += tar.errors.take();
    }
    errors += tar.errors.take();
    if (!tar.exit()->ok())
      throw Error(fmt::format("tar {}: {}", tar.exit()->describe(), errors.substr(0, errors.find('\n'))));
  }

  Reader input_{Descriptor(STDIN_FILENO)};
  std::string unread_;
  double patience_s_ = 30;  ///< For a launcher that was lost without a word.
  Clock::time_point told_at_;
  const Pulse pulse_ = [this] {
    if (seconds_since(told_at_) > 1) tell({{"alive", true}});
  };
};

}  // namespace

int receive_shipment() try {
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  Receiver().run();
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  write_all(STDOUT_FILENO, to_line({{"problem", error.what()}}));
  return EXIT_FAILURE;
}

}  // namespace poseidon::launcher

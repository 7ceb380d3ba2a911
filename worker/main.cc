#include <poseidon/poseidon.h>

#include <cstdio>
#include <stdexcept>

#include "worker/options.h"
#include "worker/train.h"

int main(int argc, char** argv) {
  const worker::CommandLine line = worker::parse_command_line(argc, argv);
  return poseidon::run(line.settings, [&](poseidon::Session& session) {
    if (!line.error.empty()) throw std::runtime_error(line.error);
    if (line.answer.empty()) {
      worker::train(session, line.options);
    } else if (session.is_chief()) {
      std::fputs(line.answer.c_str(), stdout);
    }
  });
}

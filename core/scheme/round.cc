#include "core/scheme/round.h"

#include "core/scheme/scheme.h"

namespace poseidon {

Task run_round(const Communicator& workers, Scheme& scheme, Round& round, RoundOpening opening,
               std::vector<ByteString>& answers) {
  Executor& executor = workers.transport().executor();
  const bool starts_ahead = opening.contributes && workers.size() > 1 && scheme.starts_ahead();
  Latch exchanged;
  round.roll_call.shut();
  if (starts_ahead) executor.spawn(scheme.exchange(round), exchanged);
  Task roll_call = workers.allgather(round.id.first_of_round(), std::move(opening.answer), answers);
  co_await roll_call;
  const bool goes_on = opening.read(answers);
  if (!goes_on) {
    round.weights.assign(workers.size(), 0);
    workers.transport().call_off(round.id);
  }
  round.roll_call.open();
  if (!starts_ahead && goes_on) executor.spawn(scheme.exchange(round), exchanged);
  co_await exchanged;
}

}  // namespace poseidon

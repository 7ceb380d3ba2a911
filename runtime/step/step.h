// The end of a step, for every framework.
//
// Workers need not be at the same point: one may take a forward more than another, or have run out of data. So wherever
// they wait for each other, they answer one and the same *roll call*, each with the *stage* that it has come to. Those
// at the earliest stage go on. The others help them, and answer again.
//
// When the earliest stage is the end of backward, the roll call ends the step. The workers at that stage are its
// *trainers*, and the others take part without data. One roll call covers all models, so it does not matter in which
// order a worker's backward reaches them, or whether it reaches one at all.
#pragma once

#include <poseidon/session.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/step/replica.h"

namespace poseidon {

/// The adapters number their other stages: below it if they come before it in a step, and above it otherwise.
constexpr int end_of_backward = 0;

struct Answer {
  int stage = end_of_backward;
  std::string note;                     ///< For the other workers' adapters.
  std::vector<int> models;              ///< The numbers of those that backward has reached.
  std::optional<std::int64_t> samples;  ///< Without a count, all trainers weigh the same.
  bool has_raised = false;              ///< Backward did not finish, so the step has no result on any worker.
  bool counts_when_idle = false;  ///< Unless samples are counted, it then weighs as a trainer with a zero gradient.
  bool allows_updates = false;    ///< Whether the adapter could exchange updates from the next step on.
};

struct RollCall {
  std::vector<int> stages;  ///< By worker, as the notes are.
  std::vector<std::string> notes;
  std::vector<int> models;             ///< Those whose step has ended.
  std::optional<std::string> refusal;  ///< Why that step has no result.
};

/// A collective. `call` names it in errors. `find` gives the model of a number, which is the same on every worker.
POSEIDON_API RollCall answer_roll_call(Session& session, const std::string& call, const Answer& answer,
                                       const std::function<Replica*(int)>& find);

}  // namespace poseidon

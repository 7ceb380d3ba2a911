// A process's membership of a job: who it is there, its models, and the collectives.
#pragma once

#include <poseidon/error.h>
#include <poseidon/gpu.h>
#include <poseidon/model.h>
#include <poseidon/settings.h>
#include <poseidon/store.h>
#include <poseidon/tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace poseidon {

class Session;

/// Names and values, as in {{"the batch size", "64"}}.
using NamedValues = std::vector<std::pair<std::string, std::string>>;

/// How many ranks serve where the settings name none: only as many as they need, or half, as under psd_worker.
enum class DefaultServers : std::uint8_t { as_needed, half };

/// The body of a `main`: joins the job, calls `work` on a worker or serves on a server, and leaves the job.
/// An exception on any rank ends the whole job, and its text is printed once. Returns the exit status.
/// With a null `work`, the process can only serve. It then takes the workers' settings, but for those that give roles.
POSEIDON_API int run(const Settings& settings, const std::function<void(Session&)>& work);
POSEIDON_API int run(const Settings& settings, DefaultServers servers, const std::function<void(Session&)>& work);

/// Asks the job to stop, as psd_run does on a signal: see `Session::should_stop`. Any thread may call it.
POSEIDON_API void request_stop() noexcept;

/// This process's part in a job. Every rank makes one. Started without a launcher, the process is the only worker.
///
/// MPI is initialised here and finalised by `close`, unless the program has initialised it before, with
/// MPI_THREAD_SERIALIZED (if it makes no MPI call while the session is open) or MPI_THREAD_MULTIPLE. The program's
/// own MPI_Finalize closes a session that is still open.
///
/// When the job fails, the cause is printed once, and every call that waits throws JobFailed. The process then has a
/// minute to save, or psd_run's --grace, and must make no MPI call but MPI_Abort.
class POSEIDON_API Session {
 public:
  explicit Session(const Settings& settings = {});
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  /// Closes the session. If an exception is on its way out, it fails the job instead, so that nobody waits in vain.
  ~Session();

  /// A server rank has nothing to do but `close`, which serves until the workers have finished.
  [[nodiscard]] bool is_server() const;

  /// This rank's place among the workers (on a server: among the servers), in the job and on this host.
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;
  [[nodiscard]] bool is_chief() const;
  [[nodiscard]] int server_count() const;
  /// Whether `staleness` is above 0 and there are several workers. Models then take `add_store`, not `add_model`.
  [[nodiscard]] bool is_asynchronous() const;
  /// Whether `compression` is set and there are several workers. Only `save_together` then saves all of the job.
  [[nodiscard]] bool compresses() const;
  /// What that comes to at present, as in "off", "gradients at 4 bits" or "updates at 1 bit".
  [[nodiscard]] std::string compression() const;
  /// Whether it is one of updates. Models then take `add_store`.
  [[nodiscard]] bool exchanges_updates() const;

  /// Whether the job has been asked to stop. The request travels with the gradients and the collectives, so the answer
  /// changes in the same call on every worker, and asking costs nothing. With a Store, it changes in `claim_step`.
  /// Once a program has asked, psd_run gives it time to save and exit.
  [[nodiscard]] bool should_stop() const;

  /// Makes the GPU of `local_rank()` the thread's current device, and returns its number. Where a host has more workers
  /// than GPUs, they go round. Throws if there is no GPU.
  int take_gpu();

  // Every worker makes the calls below, in the same order, and one at a time. If their arguments do not match, each
  // gets an Error that shows both sides, and the session stays usable.

  /// Takes the parameters in the order in which forward needs them. Compares the workers' models, copies the chief's
  /// weights to all, and chooses the plan. The chief prints that, unless it has printed the same schemes for these
  /// names last time.
  [[nodiscard]] Model add_model(std::vector<Parameter> parameters);
  /// The same for a model on the GPU.
  [[nodiscard]] Model add_model(std::vector<Parameter> parameters, const Gpu& gpu);
  /// Compares the workers' models, and copies the chief's weights to all workers, and to the servers if it needs them.
  [[nodiscard]] Store add_store(const std::vector<Parameter>& parameters, std::int64_t first_step = 0);

  /// For a program whose Models should follow `compression`, after the last push of each step. Now and then it is a
  /// collective. True means that the compression has changed. The program then waits for its gradients, and calls
  /// `Model::replan`, or else, if `exchanges_updates`, puts a Store in the place of its Model.
  [[nodiscard]] bool review_compression(bool can_exchange_updates);

  /// The collectives take host memory. This one works in place, and every worker gets the same bits.
  void allreduce(const Tensor& values, Reduction reduction = Reduction::sum);
  void broadcast(const Tensor& values, int root = 0);
  /// `all` has `size()` times as many values as `mine`, and receives them in rank order.
  void allgather(const ConstTensor& mine, const Tensor& all);
  void barrier();
  /// Throws on every worker unless all give the same list. With the subject "flags", the Error reads "the workers'
  /// flags differ: --lr is 0.1 for worker 0 on node0, and 0.5 for worker 1 on node1".
  void require_equal(const std::string& subject, const NamedValues& mine);

  /// Waits until every worker has finished, and leaves the job. Throws if the job failed.
  void close();

 private:
  friend struct Adapter;
  friend class CheckpointFolder;
  friend int run(const Settings& settings, DefaultServers servers, const std::function<void(Session&)>& work);
  class State;
  explicit Session(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace poseidon

// What the Python package needs of a session beyond the public API. It is not installed, and may change at any time.
#pragma once

#include <poseidon/session.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/base/bytes.h"

namespace poseidon {

class Job;

struct POSEIDON_API Adapter {
  static Job& job_of(const Session& session);
  static std::shared_ptr<Job> share_job(const Session& session);

  /// As `Session::add_model`, in the place of an `earlier` model, if there is one.
  static Model add_model(Session& session, std::vector<Parameter> parameters, const std::optional<Gpu>& gpu,
                         const Model* earlier);

  /// A collective: every worker's bytes, whatever their count. `call` says what it is for, and must be the same on all.
  static std::vector<ByteString> allgather(Session& session, const std::string& call, ConstBytes mine);

  /// A collective. It starts NCCL and measures the GPUs, which a model's first plan would otherwise do when the
  /// framework holds the most memory.
  static void open_gpus(Session& session, const Gpu& gpu);
  /// `empty_cache` has the framework give back the GPU's memory that it does not use. Any thread may call it.
  static void when_gpu_is_full(void (*empty_cache)() noexcept);

  /// One for each tensor on the GPU, as its stream will leave it. Waits for that stream, and for no other rank.
  static std::vector<std::uint64_t> checksums(Session& session, const Gpu& gpu,
                                              const std::vector<ConstTensor>& tensors);

  /// As `Store::claim_step`, from 0 for each counter. Without a limit there is always a number, also after a stop.
  static std::optional<std::int64_t> claim_step(Session& session, std::uint32_t counter,
                                                std::optional<std::int64_t> limit);

  /// Fails the job, as an exception does in `run`.
  static void fail(Session& session, const std::string& cause);

  /// A thread that waits calls this twenty times a second. True fails the job, since only that frees the buffers.
  static void set_interrupt_check(Session& session, std::function<bool()> is_interrupted);

  /// Under psd_run, a stop signal from outside becomes a request before it reaches the handler that it has now.
  static void intercept_stop_signal(int signal);

  /// At the end, this worker waits for the others for as long as they live, as one of torchrun's would.
  static void allow_late_finish(Session& session);

  /// For a program that keeps checkpoints of its own. The first returns the step that psd_run has seen it save, or 0.
  static std::int64_t declare_resumable();
  static void note_saved(std::int64_t step);
  /// Whether the request to stop is for a resize for which nobody waits. The workers may differ for a moment.
  static bool stop_can_wait();
  /// psd_run gives that cause to those who wait to join.
  static void forbid_resize(const std::string& cause);

  /// The program uses MPI too, so closing the session must not end that.
  static void share_mpi();

  /// Whether `trace` is set, so that even a lone worker has to pass its gradients through a Model.
  static bool is_traced(const Session& session);

  /// Whether the setting `scheme` names one that sends factors, so that even the smallest layer should offer them.
  static bool forces_factors(const Session& session);

  /// As in "worker 1 on node3".
  static std::string worker_name(const Session& session, int worker);
};

}  // namespace poseidon

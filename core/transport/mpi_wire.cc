#include <fmt/core.h>
#include <mpi.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

#include "core/keeper/connections.h"
#include "core/keeper/watchdog.h"
#include "core/transport/shared_memory.h"
#include "core/transport/wire.h"

namespace poseidon {
namespace {

std::atomic<bool> is_mpi_shared = false;
pid_t mpis_process = 0;  ///< A forked child has the same exit handlers.

void check(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw Error(fmt::format("{} failed: {}", call, text.data()));
}

int mpi_count(std::size_t size_bytes) {
  if (!std::in_range<int>(size_bytes)) throw Error(fmt::format("a packet of {} bytes is too large", size_bytes));
  return static_cast<int>(size_bytes);
}

std::string missing_ranks(double patience_s) {
  return fmt::format("not every rank has opened a session after {:g} s ('stall_timeout')", patience_s);
}

/// Under bare mpirun, each rank would listen on every interface, though no peer needs that.
void keep_to_shared_memory_on_one_machine() {
  const char* const all = std::getenv("OMPI_COMM_WORLD_SIZE");
  const char* const here = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (all != nullptr && here != nullptr && std::string_view(all) == here && has_shared_memory_for(std::atoi(all))) {
    setenv("OMPI_MCA_btl", "self,vader", /*overwrite=*/0);
  }
}

/// Returns whether this call initialised MPI.
bool initialize_mpi(double patience_s) {
  int finalized = 0;
  check(MPI_Finalized(&finalized), "MPI_Finalized");
  if (finalized != 0) {
    throw Error("MPI has been finalised, and cannot start again. For several sessions, call MPI_Init_thread first");
  }
  const bool ours = !mpi_is_initialized();
  int level = MPI_THREAD_SINGLE;
  if (ours) {
    mpis_process = getpid();
    // With more ranks than cores Open MPI yields in every poll, which costs a thread that sleeps its time slice.
    setenv("OMPI_MCA_mpi_yield_when_idle", "0", /*overwrite=*/0);
    keep_to_shared_memory_on_one_machine();
    const Watchdog watchdog(patience_s, missing_ranks(patience_s));
    // The program may call MPI too, while the progress thread does.
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
  } else {
    check(MPI_Query_thread(&level), "MPI_Query_thread");
  }
  if (level < MPI_THREAD_SERIALIZED) {
    throw Error("Poseidon calls MPI from a thread of its own: ask MPI_Init_thread for MPI_THREAD_SERIALIZED or more");
  }
  return ours;
}

/// Unlike MPI_Wait, this neither spins nor hangs. Returns whether the collective has ended in time.
bool await_collective(MPI_Request& request, double patience_s) {
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    // Open MPI advances a non-blocking collective by one small stage in a call.
    for (int i = 0; i < 8 && done == 0; ++i) check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    if (done != 0) return true;
    if (std::chrono::steady_clock::now() - start > std::chrono::duration<double>(patience_s)) return false;
  }
}

/// A communicator of our own, so that no packet meets the program's.
MPI_Comm duplicate_world(double patience_s) {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Comm_idup(MPI_COMM_WORLD, &comm, &request), "MPI_Comm_idup");
  if (!await_collective(request, patience_s)) throw Error(missing_ranks(patience_s));
  check(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return comm;
}

/// The first thing that MPI_Finalize does is to delete the attributes of MPI_COMM_SELF.
void call_at_finalize(const std::shared_ptr<std::function<void()>>& action) {
  using Handle = std::shared_ptr<std::function<void()>>;
  const auto on_delete = [](MPI_Comm /*comm*/, int /*key*/, void* value, void* /*state*/) {
    const std::unique_ptr<Handle> handle(static_cast<Handle*>(value));
    if (const std::function<void()> call = std::exchange(**handle, {})) call();
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr), "MPI_Comm_create_keyval");
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, new Handle(action)), "MPI_Comm_set_attr");
  check(MPI_Comm_free_keyval(&key), "MPI_Comm_free_keyval");
}

/// A process that fails leaves MPI as it is, and does not wait for the others.
void finalize_at_exit(int status, void* /*nothing*/) {
  int finalized = 0;
  if (status == 0 && getpid() == mpis_process && MPI_Finalized(&finalized) == MPI_SUCCESS && finalized == 0)
    MPI_Finalize();
}

class MpiWire final : public Wire {
 public:
  explicit MpiWire(double patience_s) : owns_mpi_(initialize_mpi(patience_s)), comm_(duplicate_world(patience_s)) {
    check(MPI_Comm_rank(comm_, &rank_), "MPI_Comm_rank");
    check(MPI_Comm_size(comm_, &size_), "MPI_Comm_size");
    backlog_bytes_.resize(size_);
    call_at_finalize(before_mpi_ends_);
  }

  MpiWire(const MpiWire&) = delete;
  MpiWire& operator=(const MpiWire&) = delete;
  ~MpiWire() override { *before_mpi_ends_ = {}; }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void send(int peer, int tag, ConstBytes bytes, bool confirm, Done done) override {
    MPI_Request request = MPI_REQUEST_NULL;
    const auto start = confirm ? MPI_Issend : MPI_Isend;
    check(start(bytes.data(), mpi_count(bytes.size()), MPI_BYTE, peer, tag, comm_, &request), "MPI_Isend");
    int has_left = 0;
    if (!confirm) check(MPI_Request_get_status(request, &has_left, MPI_STATUS_IGNORE), "MPI_Request_get_status");
    if (confirm || has_left != 0) return track(request, std::move(done));
    backlog_bytes_[peer] += bytes.size();
    track(request, [this, peer, size_bytes = bytes.size(), done = std::move(done)] {
      backlog_bytes_[peer] -= size_bytes;
      done();
    });
  }

  std::optional<Packet> probe() override {
    int found = 0;
    MPI_Status status;
    // A probe that finds nothing reads the network afterwards, so only the next one shows what that brought.
    for (int attempt = 0; attempt < 2 && found == 0; ++attempt) {
      check(MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &found, &probed_, &status), "MPI_Improbe");
    }
    if (found == 0) return std::nullopt;
    int count = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &count), "MPI_Get_count");
    return Packet{status.MPI_SOURCE, status.MPI_TAG, static_cast<std::size_t>(count)};
  }

  void accept(Bytes into, Done done) override {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Imrecv(into.data(), mpi_count(into.size()), MPI_BYTE, &probed_, &request), "MPI_Imrecv");
    int finished = 0;
    check(MPI_Test(&request, &finished, MPI_STATUS_IGNORE), "MPI_Test");
    if (finished != 0) return done();
    track(request, std::move(done));
  }

  void complete() override {
    if (requests_.empty()) return;
    int count = 0;
    indices_.resize(requests_.size());
    check(MPI_Testsome(mpi_count(requests_.size()), requests_.data(), &count, indices_.data(), MPI_STATUSES_IGNORE),
          "MPI_Testsome");
    if (count <= 0) return;
    std::vector<Done> finished;
    std::size_t kept = 0;
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] == MPI_REQUEST_NULL) {
        finished.push_back(std::move(callbacks_[i]));
      } else {
        requests_[kept] = requests_[i];
        std::swap(callbacks_[kept++], callbacks_[i]);
      }
    }
    requests_.resize(kept);
    callbacks_.resize(kept);
    for (const Done& done : finished) done();
  }

  [[nodiscard]] bool drained() const override { return requests_.empty(); }

  void secure(double timeout_s) override { connections_.adopt(timeout_s); }
  [[nodiscard]] double recovery_s() const override { return connections_.retry_pause_s(); }
  [[nodiscard]] double round_trip_s() const override { return connections_.round_trip_s(); }
  void limit_unsent(std::size_t size_bytes) override { connections_.limit_unsent(size_bytes); }
  [[nodiscard]] std::size_t backlog_bytes(int peer) const override { return backlog_bytes_[peer]; }

  void before_mpi_ends(const std::function<void()>& action) override {
    *before_mpi_ends_ = [this, action] {
      owns_mpi_ = false;
      action();
    };
  }

  void close() override {
    constexpr double patience_s = 60;
    constexpr const char* complaint = "a rank was lost while the job was ending";
    *before_mpi_ends_ = {};
    const bool finalizes = owns_mpi_ && !is_mpi_shared;
    // MPI_Finalize waits for all ranks, and a program that uses MPI itself may go on for any time.
    all_finalize_ = finalizes ? 1 : 0;
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Iallreduce(MPI_IN_PLACE, &all_finalize_, 1, MPI_INT, MPI_MIN, comm_, &request), "MPI_Iallreduce");
    if (!await_collective(request, patience_s)) throw Error(complaint);
    check(MPI_Comm_free(&comm_), "MPI_Comm_free");
    if (owns_mpi_ && !finalizes) on_exit(finalize_at_exit, nullptr);
    if (!finalizes) return;
    std::optional<Watchdog> watchdog;
    if (all_finalize_ != 0) watchdog.emplace(patience_s, complaint);
    check(MPI_Finalize(), "MPI_Finalize");
  }

 private:
  void track(MPI_Request request, Done done) {
    requests_.push_back(request);
    callbacks_.push_back(std::move(done));
  }

  Connections connections_;
  std::shared_ptr<std::function<void()>> before_mpi_ends_ = std::make_shared<std::function<void()>>();
  bool owns_mpi_;
  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 0;
  int all_finalize_ = 0;
  MPI_Message probed_ = MPI_MESSAGE_NULL;
  std::vector<MPI_Request> requests_;
  std::vector<Done> callbacks_;
  std::vector<int> indices_;
  std::vector<std::size_t> backlog_bytes_;
};

}  // namespace

bool mpi_is_initialized() {
  int initialized = 0;
  check(MPI_Initialized(&initialized), "MPI_Initialized");
  return initialized != 0;
}

void share_mpi_with_program() { is_mpi_shared = true; }

std::unique_ptr<Wire> make_mpi_wire(double patience_s) { return std::make_unique<MpiWire>(patience_s); }

}  // namespace poseidon

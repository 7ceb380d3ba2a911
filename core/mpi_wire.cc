#include <fmt/core.h>
#include <mpi.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

#include "core/watchdog.h"
#include "core/wire.h"

namespace poseidon {
namespace {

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
    // With more ranks than cores Open MPI yields in every poll, which costs a thread that sleeps its time slice.
    setenv("OMPI_MCA_mpi_yield_when_idle", "0", /*overwrite=*/0);
    const Watchdog watchdog(patience_s, missing_ranks(patience_s));
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "MPI_Init_thread");
  } else {
    check(MPI_Query_thread(&level), "MPI_Query_thread");
  }
  if (level < MPI_THREAD_SERIALIZED) {
    throw Error("Poseidon calls MPI from a thread of its own: ask MPI_Init_thread for MPI_THREAD_SERIALIZED or more");
  }
  return ours;
}

/// A communicator of our own, so that no packet meets the program's. Unlike MPI_Comm_dup, this neither spins nor hangs.
MPI_Comm duplicate_world(double patience_s) {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Comm_idup(MPI_COMM_WORLD, &comm, &request), "MPI_Comm_idup");
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    // Open MPI advances a non-blocking collective by one small stage in a call.
    for (int i = 0; i < 8 && done == 0; ++i) check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Comm_idup");
    if (done != 0) break;
    if (std::chrono::steady_clock::now() - start > std::chrono::duration<double>(patience_s)) {
      throw Error(missing_ranks(patience_s));
    }
  }
  check(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return comm;
}

class MpiWire final : public Wire {
 public:
  explicit MpiWire(double patience_s) : owns_mpi_(initialize_mpi(patience_s)), comm_(duplicate_world(patience_s)) {
    check(MPI_Comm_rank(comm_, &rank_), "MPI_Comm_rank");
    check(MPI_Comm_size(comm_, &size_), "MPI_Comm_size");
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void send(int peer, int tag, ConstBytes bytes, bool confirm, Done done) override {
    MPI_Request request = MPI_REQUEST_NULL;
    const auto start = confirm ? MPI_Issend : MPI_Isend;
    check(start(bytes.data(), mpi_count(bytes.size()), MPI_BYTE, peer, tag, comm_, &request), "MPI_Isend");
    track(request, std::move(done));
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
    finished != 0 ? done() : track(request, std::move(done));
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

  void close() override {
    check(MPI_Comm_free(&comm_), "MPI_Comm_free");
    if (!owns_mpi_) return;
    constexpr double patience_s = 60;
    const Watchdog watchdog(patience_s, "a rank was lost while the job was ending");
    check(MPI_Finalize(), "MPI_Finalize");
  }

 private:
  void track(MPI_Request request, Done done) {
    requests_.push_back(request);
    callbacks_.push_back(std::move(done));
  }

  bool owns_mpi_;
  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 0;
  MPI_Message probed_ = MPI_MESSAGE_NULL;
  std::vector<MPI_Request> requests_;
  std::vector<Done> callbacks_;
  std::vector<int> indices_;
};

}  // namespace

bool mpi_is_initialized() {
  int initialized = 0;
  check(MPI_Initialized(&initialized), "MPI_Initialized");
  return initialized != 0;
}

std::unique_ptr<Wire> make_mpi_wire(double patience_s) { return std::make_unique<MpiWire>(patience_s); }

}  // namespace poseidon

// Sends each checkpoint that the chief has written to a second host, at the lowest priority on the link.
//
// A worker is *apart* if its folder is not the chief's own. The *holder* is one of those, and keeps the copies in its
// folder. A file travels in pieces, from disk to disk, so it takes little memory. One that is written while another is
// under way is sent afterwards, unless a third has taken its place by then: training never waits for a copy.
#pragma once

#include <atomic>
#include <fstream>
#include <memory>
#include <mutex>
#include <set>

#include "core/transport/communicator.h"
#include "runtime/checkpoint/checkpoint_files.h"
#include "runtime/progress/engine.h"

namespace poseidon {

/// The folder of a worker that is apart. It is left alone until a copy comes. Any thread may call.
class CopyFolder {
 public:
  CopyFolder(CheckpointFiles files, const Offer& start, std::uint32_t chiefs_place)
      : files_(std::move(files)), start_(start), chiefs_place_(chiefs_place) {}

  /// Writes the checkpoint that the job has resumed from, unless a later one has come. These two throw Error.
  void keep_resumed(std::int64_t step, ConstBytes bytes);
  void keep_piece(std::int64_t step, ConstBytes piece, bool is_first, bool is_last);

 private:
  void take();

  std::mutex mutex_;
  CheckpointFiles files_;
  Offer start_;
  std::uint32_t chiefs_place_;
  bool is_taken_ = false;
};

class CheckpointCopies : public std::enable_shared_from_this<CheckpointCopies> {
 public:
  /// `apart` has those workers. Each of them calls `listen`, and so does the chief.
  CheckpointCopies(Engine& engine, const Communicator& workers, Channel channel, const std::set<int>& apart);
  void listen(std::shared_ptr<CopyFolder> folder);

  /// The first on another host, if there is one.
  [[nodiscard]] int holder() const { return holder_; }

  /// For any of the chief's threads. The file may be removed at once.
  void send(std::int64_t step, const std::filesystem::path& path, bool holder_has_it);
  /// Returns when the newest has arrived, or the job has failed. A job that has been asked to stop waits only for a
  /// while, unless the chief is leaving it.
  void finish();

 private:
  struct File {
    std::int64_t step;
    std::ifstream stream;
    std::uint64_t size_bytes;
    std::set<int> sent_to;
  };

  /// It comes ahead of the piece's bytes. The answer is an error's text, which is empty if all went well.
  struct Piece {
    std::uint64_t round;
    std::int64_t step;
    std::uint64_t size_bytes;
    bool is_first;
    bool is_last;
  };

  void start_sending(std::shared_ptr<File> file);
  /// The worker that shall have the newest checkpoint, or 0 for none.
  int target();
  Task send_while_due(std::shared_ptr<File> file);
  Task send_file(std::shared_ptr<File> file, int worker);
  Task receive(std::shared_ptr<CopyFolder> folder, Piece piece);

  Engine& engine_;
  const Communicator& workers_;
  Channel channel_;
  std::set<int> apart_;
  int holder_;
  std::atomic<int> started_ = 0;  ///< The tasks that have yet to end.
  std::atomic<bool> is_finishing_ = false;

  // For the engine's tasks and listeners.
  std::shared_ptr<File> newest_;
  bool is_sending_ = false;
  std::uint64_t rounds_ = 0;
  Buffer piece_;
  Latch answered_;
  std::string answer_;
  bool has_warned_ = false;
  std::optional<Clock::time_point> stopping_since_;
};

}  // namespace poseidon

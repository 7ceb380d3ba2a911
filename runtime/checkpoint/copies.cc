#include "runtime/checkpoint/copies.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "core/base/log.h"
#include "core/keeper/status_page.h"

namespace poseidon {
namespace {

constexpr Priority copy_priority = std::numeric_limits<Priority>::max();
/// Each piece costs two round trips.
constexpr std::uint64_t copy_piece_bytes = 8 * mebibyte;
/// The chief's own disk has the checkpoint by then, and whoever has asked for the stop will not wait for long.
constexpr double copy_at_stop_s = 10;

}  // namespace

void CopyFolder::take() {
  if (is_taken_) return;
  files_.take(std::chrono::seconds(2));
  files_.make_way_for(start_, chiefs_place_);
  is_taken_ = true;
}

void CopyFolder::keep_resumed(std::int64_t step, ConstBytes bytes) {
  const std::lock_guard lock(mutex_);
  if (is_taken_) return;
  take();
  files_.write(step, {{}, {bytes}});
}

void CopyFolder::keep_piece(std::int64_t step, ConstBytes piece, bool is_first, bool is_last) {
  const std::lock_guard lock(mutex_);
  take();
  files_.write_piece(step, piece, is_first, is_last);
}

CheckpointCopies::CheckpointCopies(Engine& engine, const Communicator& workers, Channel channel,
                                   const std::set<int>& apart)
    : engine_(engine),
      workers_(workers),
      channel_(channel),
      apart_(apart),
      holder_(std::ranges::min(apart, {}, [&](int worker) { return workers.hosts()[worker] == workers.hosts()[0]; })) {}

void CheckpointCopies::listen(std::shared_ptr<CopyFolder> folder) {
  Transport& transport = engine_.transport();
  const auto hear = [self = shared_from_this(), folder = std::move(folder), &transport](int, ConstBytes payload) {
    if (transport.is_cancelled()) return;
    if (folder) return transport.executor().spawn(self->receive(folder, ByteReader(payload).read<Piece>()));
    self->answer_ = text_of(payload);
    self->answered_.count_down();
  };
  engine_.locked([&] { transport.listen(channel_, hear); });
}

void CheckpointCopies::send(std::int64_t step, const std::filesystem::path& path, bool holder_has_it) {
  std::ifstream stream(path, std::ios::binary | std::ios::ate);
  if (!stream) return log_line(fmt::format("warning: cannot read {}, so it has no copy", path.string()));
  const auto size_bytes = static_cast<std::uint64_t>(stream.tellg());
  start_sending(
      std::make_shared<File>(File{step, std::move(stream), size_bytes, {holder_has_it ? holder_ : workers_.me()}}));
}

void CheckpointCopies::start_sending(std::shared_ptr<File> file) {
  ++started_;
  engine_.start(send_while_due(std::move(file)));
}

void CheckpointCopies::finish() try {
  if (!engine_.runs_tasks()) return;
  is_finishing_ = true;
  start_sending(nullptr);  // An heir may have been named since the last save.
  engine_.wait([this] { return started_ == 0; }, {channel_, [] { return "the checkpoint's copy"; }});
} catch (const JobFailed&) {
  return;  // Closing the session throws it again.
}

int CheckpointCopies::target() {
  const StatusPage& page = own_status_page();
  if (!is_finishing_ || !page.stop_is_requested) return holder_;
  if (apart_.contains(page.heir())) return page.heir();
  if (!stopping_since_) stopping_since_ = Clock::now();
  return seconds_since(*stopping_since_) < copy_at_stop_s ? holder_ : 0;
}

Task CheckpointCopies::send_while_due(std::shared_ptr<File> file) {
  if (file) newest_ = std::move(file);
  if (!std::exchange(is_sending_, true)) {
    for (int worker = 0; newest_ && (worker = target()) != 0 && !newest_->sent_to.contains(worker);) {
      Task sent = send_file(newest_, worker);
      co_await sent;
    }
    is_sending_ = false;
    if (newest_ && target() == 0 && newest_->sent_to.insert(holder_).second)
      log_line(fmt::format("warning: step {} has no copy on a second host, since that took too long", newest_->step));
  }
  --started_;
}

Task CheckpointCopies::send_file(std::shared_ptr<File> file, int worker) {
  Transport& transport = engine_.transport();
  const int peer = workers_.peer(worker);
  answer_.clear();
  file->stream.clear();
  file->stream.seekg(0);
  for (std::uint64_t offset = 0; offset < file->size_bytes && answer_.empty(); offset += copy_piece_bytes) {
    if (worker != target() || (is_finishing_ && file != newest_)) co_return;
    const Bytes bytes = piece_.resize(std::min(copy_piece_bytes, file->size_bytes - offset));
    Task read = transport.executor().run_aside(
        [&] { file->stream.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes)); });
    co_await read;
    if (!file->stream) {
      answer_ = "the chief's disk cannot read it";
      break;
    }
    const Piece piece{++rounds_, file->step, bytes.size(), offset == 0, offset + bytes.size() == file->size_bytes};
    answered_.add();
    transport.send_control(peer, {channel_}, bytes_of_value(piece));
    transport.send({peer, {channel_, piece.round}, bytes, copy_priority}, answered_);
    co_await answered_;
  }
  file->sent_to.insert(worker);
  if (!std::exchange(has_warned_, !answer_.empty()) && has_warned_) {
    log_line(fmt::format("warning: {} has no copy of step {}: {}", engine_.name(peer), file->step, answer_));
  }
}

Task CheckpointCopies::receive(std::shared_ptr<CopyFolder> folder, Piece piece) {
  Transport& transport = engine_.transport();
  const int chief = workers_.peer(0);
  const Bytes bytes = piece_.resize(piece.size_bytes);
  Latch received;
  transport.receive({chief, {channel_, piece.round}, bytes.size(), bytes.data()}, received);
  co_await received;
  std::string complaint;
  Task written = transport.executor().run_aside([&] {
    try {
      folder->keep_piece(piece.step, bytes, piece.is_first, piece.is_last);
    } catch (const Error& error) {
      complaint = error.what();
    }
  });
  co_await written;
  transport.send_control(chief, {channel_}, bytes_of(complaint));
}

}  // namespace poseidon

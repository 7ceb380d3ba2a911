// A message whose receiver knows only how long it can be at most. It starts with its own size.
#pragma once

#include "core/base/buffer.h"
#include "core/transport/message.h"

namespace poseidon {

class SizedMessage {
 public:
  /// It is empty at first. Its memory comes from the pool, if there is one.
  explicit SizedMessage(std::size_t most_bytes, BufferPool* pool = nullptr)
      : pool_(pool), most_bytes_(size_prefix_bytes + most_bytes) {
    if (pool != nullptr) buffer_ = pool->take(most_bytes_);
    if (pool == nullptr) buffer_.resize(most_bytes_);
    set_size(0);
  }
  SizedMessage(const SizedMessage&) = delete;
  SizedMessage& operator=(const SizedMessage&) = delete;
  ~SizedMessage() {
    if (pool_ != nullptr) pool_->give_back(std::move(buffer_));
  }

  /// The sender writes to the front of this, and then says how much.
  [[nodiscard]] Bytes room() const { return buffer_.bytes().first(most_bytes_).subspan(size_prefix_bytes); }
  void set_size(std::uint64_t size_bytes) { std::memcpy(buffer_.bytes().data(), &size_bytes, size_prefix_bytes); }
  [[nodiscard]] ConstBytes content() const { return ByteReader(buffer_.bytes()).read_bytes(); }

  [[nodiscard]] Outgoing to(int peer, const MessageId& id, Priority priority) const {
    const ConstBytes bytes = buffer_.bytes().first(size_prefix_bytes + content().size());
    return {.peer = peer, .id = id, .bytes = bytes, .priority = priority, .is_sized = true};
  }
  [[nodiscard]] Incoming from(int peer, const MessageId& id) {
    return {.peer = peer, .id = id, .size_bytes = most_bytes_, .into = buffer_.bytes().data(), .is_sized = true};
  }

 private:
  BufferPool* pool_;
  std::size_t most_bytes_;
  Buffer buffer_;
};

}  // namespace poseidon

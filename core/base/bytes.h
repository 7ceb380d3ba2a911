// Views of raw memory, and the encoding of the small messages that ranks send each other.
#pragma once

#include <poseidon/error.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

namespace poseidon {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;
using ByteString = std::vector<std::byte>;

struct Copy {
  ConstBytes from;
  Bytes to;
};

constexpr std::size_t kibibyte = std::size_t{1} << 10;
constexpr std::size_t mebibyte = std::size_t{1} << 20;

/// Unlike a loop, this is quick in any build.
inline void zero_out(Bytes bytes) {
  if (!bytes.empty()) std::memset(bytes.data(), 0, bytes.size());
}

inline ConstBytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(ConstBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Appends a value as it lies in memory: the ranks of a job run one version, on hosts of one byte order.
template <class T>
void write(ByteString& out, const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  const std::size_t offset = out.size();
  out.resize(offset + sizeof(T));
  std::memcpy(out.data() + offset, &value, sizeof(T));
}

/// A value as it lies in memory, which `ByteReader::read` takes back.
template <class T>
ConstBytes bytes_of_value(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return std::as_bytes(std::span(&value, 1));
}

/// Appends bytes behind their count.
inline void write_bytes(ByteString& out, ConstBytes bytes) {
  write<std::uint64_t>(out, bytes.size());
  out.insert(out.end(), bytes.begin(), bytes.end());
}

/// Takes from the front of some bytes what `write` and `write_bytes` put there.
class ByteReader {
 public:
  explicit ByteReader(ConstBytes bytes) : rest_(bytes) {}

  template <class T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof(T)).data(), sizeof(T));
    return value;
  }
  ConstBytes read_bytes() { return take(read<std::uint64_t>()); }
  [[nodiscard]] bool empty() const { return rest_.empty(); }

 private:
  ConstBytes take(std::size_t size_bytes) {
    if (size_bytes > rest_.size())
      throw Error("a message from another rank is cut short; do all ranks run one version?");
    const ConstBytes front = rest_.first(size_bytes);
    rest_ = rest_.subspan(size_bytes);
    return front;
  }

  ConstBytes rest_;
};

}  // namespace poseidon

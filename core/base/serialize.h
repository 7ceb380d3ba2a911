// Turns a value into bytes for another rank, and back. Strings, vectors, maps, pairs and tuples may nest. A struct that
// holds any of them lists its members once, for both directions:
//
//   static auto fields(auto& self) { return std::tie(self.host, self.settings); }
#pragma once

#include <algorithm>
#include <ranges>
#include <tuple>

#include "core/base/bytes.h"

namespace poseidon {

template <class T>
concept HasFields = requires(T value) {
  T::fields(value);
};
template <class T>
concept TupleLike = requires {
  std::tuple_size<T>::value;
};
/// A range that can be copied as one run of bytes.
template <class T, class Element = std::ranges::range_value_t<T>>
concept FlatRange = std::ranges::contiguous_range<T> && std::is_trivially_copyable_v<Element> && !HasFields<Element>;

template <class T>
void serialize_into(ByteString& out, const T& value) {
  if constexpr (HasFields<T>) {
    serialize_into(out, T::fields(value));
  } else if constexpr (TupleLike<T>) {
    std::apply([&](const auto&... members) { (serialize_into(out, members), ...); }, value);
  } else if constexpr (!std::ranges::range<T>) {
    write(out, value);
  } else if constexpr (FlatRange<T>) {
    write_bytes(out, std::as_bytes(std::span(value)));
  } else {
    write<std::uint64_t>(out, value.size());
    for (const auto& element : value) serialize_into(out, element);
  }
}

template <class T>
void deserialize_into(ByteReader& reader, T& value) {
  if constexpr (HasFields<T>) {
    auto fields = T::fields(value);
    deserialize_into(reader, fields);
  } else if constexpr (TupleLike<T>) {
    std::apply([&](auto&... members) { (deserialize_into(reader, members), ...); }, value);
  } else if constexpr (!std::ranges::range<T>) {
    value = reader.read<T>();
  } else if constexpr (std::is_same_v<T, ConstBytes>) {
    value = reader.read_bytes();
  } else if constexpr (FlatRange<T>) {
    const ConstBytes bytes = reader.read_bytes();
    value.resize(bytes.size() / sizeof(value[0]));
    const Bytes elements = std::as_writable_bytes(std::span(value));
    std::copy_n(bytes.begin(), elements.size(), elements.begin());
  } else if constexpr (requires { typename T::mapped_type; }) {
    std::vector<std::pair<typename T::key_type, typename T::mapped_type>> entries;
    deserialize_into(reader, entries);
    value = {entries.begin(), entries.end()};
  } else {
    for (auto left = reader.read<std::uint64_t>(); left > 0; --left) deserialize_into(reader, value.emplace_back());
  }
}

template <class T>
ByteString serialize(const T& value) {
  ByteString bytes;
  serialize_into(bytes, value);
  return bytes;
}

/// Reads from the front of `bytes`. A `ConstBytes` in the result points into them.
template <class T>
T deserialize(ConstBytes bytes) {
  ByteReader reader(bytes);
  T value{};
  deserialize_into(reader, value);
  return value;
}

}  // namespace poseidon

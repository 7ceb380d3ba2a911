// Encodes a record of names and lists for another rank. NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE names its fields.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace poseidon {

template <class Record>
std::string to_cbor(const Record& record) {
  std::string bytes;
  nlohmann::json::to_cbor(nlohmann::json(record), bytes);
  return bytes;
}

template <class Record>
Record from_cbor(std::string_view bytes) {
  return nlohmann::json::from_cbor(bytes).get<Record>();
}

}  // namespace poseidon

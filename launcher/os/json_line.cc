#include "launcher/os/json_line.h"

namespace poseidon::launcher {
namespace {

constexpr std::string_view marker = "@poseidon ";

std::string latin1_to_utf8(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xC0 | byte >> 6);
    text += static_cast<char>(byte >= 0x80 ? byte & 0xBF : byte);
  }
  return text;
}

std::string utf8_to_latin1(std::string_view text) {
  std::string bytes;
  for (const char c : text) {
    if ((c & 0xC0) == 0x80) {  // The parser has seen to it that such a byte follows another.
      bytes.back() = static_cast<char>(bytes.back() << 6 | (c & 0x3F));
    } else {
      bytes += c;
    }
  }
  return bytes;
}

/// Converts every string and every key.
Json recoded(const Json& value, std::string (*convert)(std::string_view)) {
  if (value.is_string()) return convert(value.get_ref<const std::string&>());
  if (value.is_primitive()) return value;
  Json result(value.type());
  for (const auto& [key, item] : value.items()) {
    (value.is_array() ? result.emplace_back() : result[convert(key)]) = recoded(item, convert);
  }
  return result;
}

}  // namespace

std::string to_line(const Json& message) {
  return std::string(marker) + recoded(message, latin1_to_utf8).dump() + '\n';
}

Json from_line(std::string_view line) {
  const std::size_t start = line.find(marker);
  if (start == std::string_view::npos) return Json::object();
  const auto is_shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) { return depth < 8; };
  const Json message = Json::parse(line.substr(start + marker.size()), is_shallow, /*allow_exceptions=*/false);
  return message.is_object() ? recoded(message, utf8_to_latin1) : Json::object();
}

Json await_message(Reader& input, double patience_s) {
  while (!input.ended() && wait_readable(input.descriptor(), patience_s)) {
    if (const std::vector<std::string> lines = input.take_lines(); !lines.empty()) return from_line(lines.front());
  }
  return Json::object();
}

}  // namespace poseidon::launcher

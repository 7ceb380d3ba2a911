#include "core/settings/config_value.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poseidon/error.h>

#include <algorithm>
#include <cmath>

namespace poseidon {
namespace {

using Form = SettingValue::Form;

constexpr std::size_t max_name_length = 253;  // The limit of DNS.
constexpr double max_bytes = 0x1p40;
constexpr double max_seconds = 1e9;  // A deadline this far off still fits a clock's 64 bits of nanoseconds.

[[noreturn]] void refuse(const SettingValue& value, std::string_view expected) {
  if (value.form == Form::list) throw Error(fmt::format("expected {}, but found a list", expected));
  const std::string found = value.form == Form::text ? excerpt(value.text) : value.text;
  throw Error(fmt::format("expected {}, but found {}", expected, found));
}

/// Zero for an unknown unit.
double bytes_in(const std::string& unit) {
  if (unit.empty() || unit == "b") return 1;
  double bytes = 1;
  for (const std::string prefix : {"k", "m", "g"}) {
    bytes *= 1024;
    if (unit == prefix || unit == prefix + "b" || unit == prefix + "ib") return bytes;
  }
  return 0;
}

/// A name cannot start with a dash, so no program will take it for an option.
bool is_name(std::string_view text, std::string_view punctuation) {
  return !text.empty() && text.size() <= max_name_length && text.front() != '-' && is_alphanumeric(text, punctuation);
}

bool is_host(std::string_view text) {
  const bool is_ipv6 = std::count(text.begin(), text.end(), ':') >= 2;
  return is_name(text, is_ipv6 ? ".-_:%[]" : ".-_");
}

}  // namespace

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(spaces), text.size()));
  return text.substr(0, text.find_last_not_of(spaces) + 1);
}

bool is_alphanumeric(std::string_view text, std::string_view punctuation) {
  return std::ranges::all_of(text, [&](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
           punctuation.find(c) != std::string_view::npos;
  });
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t shown = 80;
  return fmt::format("{:?}{}", text.substr(0, shown), text.size() > shown ? "..." : "");
}

bool is_word(const SettingValue& value, std::string_view word) { return lowercase(trim(value.text)) == word; }

std::size_t parse_choice(const SettingValue& value, std::initializer_list<std::string_view> words) {
  const auto* const match = std::find(words.begin(), words.end(), lowercase(trim(value.text)));
  if (match == words.end()) refuse(value, fmt::format("one of \"{}\"", fmt::join(words, "\", \"")));
  return match - words.begin();
}

bool parse_boolean(const SettingValue& value) {
  for (const char* word : {"true", "t", "yes", "y", "on", "1"}) {
    if (is_word(value, word)) return true;
  }
  for (const char* word : {"false", "f", "no", "n", "off", "0"}) {
    if (is_word(value, word)) return false;
  }
  refuse(value, "true or false");
}

int parse_integer(const SettingValue& value, int least, int most) {
  const auto number = to_number<int>(trim(value.text));
  if (!number || *number < least || *number > most) {
    refuse(value, fmt::format("a whole number from {} to {}", least, most));
  }
  return *number;
}

std::size_t parse_bytes(const SettingValue& value, std::size_t least) {
  const std::string text = lowercase(trim(value.text));
  const std::size_t unit = std::min(text.find_first_of("bkmg"), text.size());
  const double bytes = to_number<double>(trim(text.substr(0, unit))).value_or(0) * bytes_in(text.substr(unit));
  if (std::floor(bytes) != bytes || bytes < static_cast<double>(least) || bytes > max_bytes) {
    refuse(value, fmt::format(R"(a size in whole bytes from {} to 1024GiB, such as 65536 or "4MiB")", least));
  }
  return static_cast<std::size_t>(bytes);
}

double parse_seconds(const SettingValue& value) {
  const double seconds = to_number<double>(trim(value.text)).value_or(0);
  if (std::isnan(seconds) || seconds <= 0 || seconds > max_seconds) {
    refuse(value, "a number of seconds above 0 and at most 1e9, such as 30 or 0.5");
  }
  return seconds;
}

std::string parse_text(const SettingValue& value) {
  if (value.form != Form::text) refuse(value, "text in quotes");
  if (value.text.find('\0') != std::string::npos) refuse(value, "text with no NUL character");
  return value.text;
}

std::string parse_host(const SettingValue& value) {
  std::string host(trim(parse_text(value)));
  if (!is_host(host)) refuse(value, "one host name or IP address, with no user and no port");
  return host;
}

std::string parse_username(const SettingValue& value) {
  std::string name(trim(parse_text(value)));
  if (!name.empty() && !is_name(name, ".-_@\\$")) refuse(value, "a login name");
  return name;
}

std::string parse_network(const SettingValue& value) {
  std::string network(trim(parse_text(value)));
  const std::size_t slash = network.find('/');
  in_addr address{};
  const bool is_address = inet_pton(AF_INET, network.substr(0, slash).c_str(), &address) == 1;
  const bool valid = slash == std::string::npos
                         ? is_name(network, ".-_:") && !is_address
                         : is_address && to_number<unsigned>(network.substr(slash + 1)).value_or(33) <= 32;
  if (!valid) refuse(value, R"(an interface such as "eth0", or an IPv4 subnet such as "10.0.0.0/24")");
  return network;
}

std::string parse_address(const SettingValue& value) {
  constexpr std::string_view protocol = "tcp://";
  std::string address(trim(parse_text(value)));
  if (address.empty()) return address;
  const std::size_t colon = address.rfind(':');
  const int port = to_number<int>(address.substr(colon + 1)).value_or(0);
  if (!address.starts_with(protocol) || port < 1 || port > 65535 ||
      !is_host(address.substr(protocol.size(), colon - protocol.size()))) {
    refuse(value, "tcp://HOST:PORT, with a port from 1 to 65535");
  }
  return address;
}

std::vector<SettingValue> parse_list(const SettingValue& value) {
  if (value.form == Form::literal) refuse(value, "a list");
  std::vector<SettingValue> entries;
  const auto add = [&](std::string_view text) {
    if (entries.size() == max_list_entries) {
      throw Error(fmt::format("the list is over the limit of {} entries", max_list_entries));
    }
    entries.emplace_back().text = text;
  };
  for (const std::string& item : value.items) add(item);
  const std::string_view text = trim(value.text);
  for (std::size_t first = 0; !text.empty() && first <= text.size();) {
    const std::size_t comma = std::min(text.find(',', first), text.size());
    add(text.substr(first, comma - first));
    first = comma + 1;
  }
  return entries;
}

}  // namespace poseidon

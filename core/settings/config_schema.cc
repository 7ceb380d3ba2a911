#include "core/settings/config_schema.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <array>
#include <limits>
#include <vector>

#include "core/settings/scheme_list.h"

namespace poseidon {
namespace {

using Value = const SettingValue&;

constexpr int max_blocks_in_flight = 1024;
constexpr std::size_t min_block_bytes = 8;  // One value of the widest type.

template <class Parse>
auto parse_each(Value list, Parse parse) {
  std::vector<decltype(parse(list))> parsed;
  for (Value entry : parse_list(list)) {
    try {
      parsed.push_back(parse(entry));
    } catch (const Error& error) {
      throw Error(fmt::format("entry {}: {}", parsed.size() + 1, error.what()));
    }
  }
  return parsed;
}

Role parse_role(Value value) { return parse_choice(value, {"worker", "ps"}) == 0 ? Role::worker : Role::server; }

#define POSEIDON_SCHEME_NAME(name) #name,
#define POSEIDON_OR_SCHEME(name) " or " #name

std::string parse_scheme(Value value) {
  const std::initializer_list<std::string_view> names{"auto", POSEIDON_FOR_EACH_SCHEME(POSEIDON_SCHEME_NAME)};
  return std::string(names.begin()[parse_choice(value, names)]);
}

std::optional<std::int64_t> parse_staleness(Value value) {
  if (is_word(value, "unbounded")) return std::nullopt;
  try {
    return parse_integer(value, 0, std::numeric_limits<int>::max());
  } catch (const Error& error) {
    throw Error(fmt::format(R"({} (for no limit, write "unbounded"))", error.what()));
  }
}

std::optional<double> parse_compression(Value value) {
  constexpr double largest_ratio = 4096;
  if (is_word(value, "auto")) return std::nullopt;
  if (is_word(value, "off") || is_word(value, "false")) return 1;  // YAML reads a bare `off` as false.
  const std::optional<double> ratio = to_number<double>(trim(value.text));
  if (ratio && *ratio >= 1 && *ratio <= largest_ratio) return ratio;
  throw Error(fmt::format(R"(expected "off", "auto" or a ratio from 1 to {}, but found {})", largest_ratio,
                          value.form == SettingValue::Form::list ? "a list" : excerpt(value.text)));
}

std::string spell_compression(const Config& config) {
  if (!config.compression) return "auto";
  return config.compression == 1 ? "off" : fmt::to_string(*config.compression);
}

std::optional<int> parse_client_id(Value value) {
  const int id = parse_integer(value, -1, max_list_entries - 1);
  return id < 0 ? std::nullopt : std::optional(id);
}

std::string parse_command(Value value) {
  if (is_word(value, "") && value.form == SettingValue::Form::text) throw Error("the command is empty");
  return parse_text(value);
}

std::string spell_count(const std::vector<std::string>& hosts) {
  return hosts.empty() ? "unset" : fmt::format("a list of {}", hosts.size());
}

/// Every rank sends its spelling to every other, so a long list goes as a checksum.
std::string spell_list(const std::vector<std::string>& entries) {
  constexpr std::size_t longest_shown = 200;
  if (entries.empty()) return "unset";
  std::string text = fmt::to_string(fmt::join(entries, ","));
  if (text.size() <= longest_shown) return text;
  const auto checksum = crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size());
  return fmt::format("a list of {} with checksum {:08x}", entries.size(), checksum);
}

std::string spell_roles(const Config& config) {
  std::vector<std::string> names;
  for (const Role role : config.roles) names.emplace_back(role == Role::server ? "ps" : "worker");
  return spell_list(names);
}

constexpr auto keys = std::to_array<SchemaKey>({
    {file_key, "A file of settings: JSON if its name ends in .json, else TOML", [](Config&, Value) {}},
    {"worker_nodes", "The workers' hosts, one entry a rank",
     [](Config& c, Value v) { c.worker_nodes = parse_each(v, parse_host); },
     [](const Config& c) { return spell_count(c.worker_nodes); }},
    {"server_nodes", "The servers' hosts, one entry a rank",
     [](Config& c, Value v) { c.server_nodes = parse_each(v, parse_host); },
     [](const Config& c) { return spell_list(c.server_nodes); }},
    {"master_node", "For psd_run: the master's host", [](Config& c, Value v) { c.master_node = parse_host(v); }},
    {"pem_file", "For psd_run: the private key for ssh", [](Config& c, Value v) { c.pem_file = parse_text(v); }},
    {"virtualenv", "For psd_run: the Python environment on each host",
     [](Config& c, Value v) { c.virtualenv = parse_text(v); }},
    {"username", "For psd_run: the login name for ssh", [](Config& c, Value v) { c.username = parse_username(v); }},
    {"ssh_port", "For psd_run: the port of every host's sshd",
     [](Config& c, Value v) { c.ssh_port = parse_integer(v, 1, 65535); }},
    {"network", "For psd_run: the interfaces or subnets for the job's traffic",
     [](Config& c, Value v) { c.network = parse_each(v, parse_network); }},
    {"command", "For psd_run: what the workers run", [](Config& c, Value v) { c.command = parse_command(v); }},
    {"ship", "For psd_run: copy the current folder to the workers' hosts, without what git ignores",
     [](Config& c, Value v) { c.ship = parse_boolean(v); }},
    {"servers", "How many ranks serve, where there is no host list (default: none, unless needed)",
     [](Config& c, Value v) { c.servers = parse_integer(v, 0, max_list_entries); },
     [](const Config& c) { return c.servers ? std::to_string(*c.servers) : "unset"; }},
    {"roles", "ps or worker for each rank, in rank order",
     [](Config& c, Value v) { c.roles = parse_each(v, parse_role); }, spell_roles},
    {"scheme", "How gradients travel: auto" POSEIDON_FOR_EACH_SCHEME(POSEIDON_OR_SCHEME) " (default: {})",
     [](Config& c, Value v) { c.scheme = parse_scheme(v); }, [](const Config& c) { return c.scheme; }},
    {"use_sfb", "Whether auto may choose sufficient factors (default: {})",
     [](Config& c, Value v) { c.use_sfb = parse_boolean(v); },
     [](const Config& c) { return fmt::to_string(c.use_sfb); }},
    {"block_size", "The largest block of a tensor on one server (default: {} bytes)",
     [](Config& c, Value v) { c.block_size = parse_bytes(v, min_block_bytes); },
     [](const Config& c) { return std::to_string(c.block_size); }},
    {"num_push_threads", "Blocks in flight to each server (default: {})",
     [](Config& c, Value v) { c.num_push_threads = parse_integer(v, 1, max_blocks_in_flight); },
     [](const Config& c) { return std::to_string(c.num_push_threads); }},
    {"num_pull_threads", "Blocks in flight from each server (default: {})",
     [](Config& c, Value v) { c.num_pull_threads = parse_integer(v, 1, max_blocks_in_flight); },
     [](const Config& c) { return std::to_string(c.num_pull_threads); }},
    {"staleness", "Steps by which a worker may lead the slowest, or unbounded (default: {})",
     [](Config& c, Value v) { c.staleness = parse_staleness(v); },
     [](const Config& c) { return c.staleness ? std::to_string(*c.staleness) : "unbounded"; }},
    {"compression", "Lossy codes for slow links: off, auto, or the wanted ratio to float32 (default: {})",
     [](Config& c, Value v) { c.compression = parse_compression(v); }, spell_compression},
    {"timeout", "Seconds of silence after which a rank counts as dead (default: {})",
     [](Config& c, Value v) { c.timeout_s = parse_seconds(v); },
     [](const Config& c) { return fmt::to_string(c.timeout_s); }},
    {"stall_timeout", "Seconds for which a live rank may keep the others waiting (default: {})",
     [](Config& c, Value v) { c.stall_timeout_s = parse_seconds(v); },
     [](const Config& c) { return fmt::to_string(c.stall_timeout_s); }},
    {"trace", "A file on the chief's host, for a timeline of all ranks that Perfetto opens",
     [](Config& c, Value v) { c.trace = parse_text(v); }, [](const Config& c) { return c.trace; }},
    {"distributed", "With false, the process trains alone",
     [](Config& c, Value v) { c.distributed = parse_boolean(v); }},
    {"master_address", "From psd_run: the master, as tcp://HOST:PORT",
     [](Config& c, Value v) { c.master_address = parse_address(v); }},
    {"client_id", "From psd_run: this worker's index, or -1",
     [](Config& c, Value v) { c.client_id = parse_client_id(v); }},
});

}  // namespace

std::span<const SchemaKey> schema() { return keys; }

}  // namespace poseidon

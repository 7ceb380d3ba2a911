#include "runtime/checkpoint/checkpoint_format.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <istream>
#include <ostream>

#include "core/math/combine.h"
#include "core/math/tensor_view.h"

namespace poseidon {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

/// The second adds the workers' differences. A file has the lowest version that can hold it.
constexpr std::string_view chiefs_version = "1";
constexpr std::string_view workers_version = "2";
constexpr std::string_view header_start = R"({"__metadata__":{"crc32":")";
constexpr std::size_t digits_at = sizeof(std::uint64_t) + header_start.size();
constexpr std::size_t digit_count = 8;
constexpr std::string_view state_prefix = "state/";
constexpr std::string_view worker_prefix = "worker/";
/// In the order of DType.
constexpr std::array<std::string_view, 9> type_codes{"F32", "F64", "F16", "BF16", "I8", "U8", "I16", "I32", "I64"};

/// Of all that follows the digits.
std::string checksum_digits(ConstBytes start, std::span<const ConstBytes> rest) {
  std::uint32_t sum = crc32_of(start.subspan(digits_at + digit_count));
  for (const ConstBytes bytes : rest) sum = crc32_of(bytes, sum);
  return fmt::format("{:08x}", sum);
}

TensorList tensors_of(const Checkpoint& checkpoint) {
  TensorList tensors;
  const auto add = [&](const std::string& prefix, const NamedTensors& model, const NamedTensors& state) {
    for (const auto& [name, tensor] : model) {
      const bool is_like_a_workers = !checkpoint.differences.empty() && name.starts_with(worker_prefix);
      if (name.starts_with(state_prefix) || is_like_a_workers || name == "__metadata__") {
        throw Error(fmt::format("a checkpoint cannot hold a parameter named '{}'", name));
      }
      tensors.emplace_back(prefix + name, tensor);
    }
    for (const auto& [name, tensor] : state)
      tensors.emplace_back(fmt::format("{}{}{}", prefix, state_prefix, name), tensor);
  };
  add("", checkpoint.model, checkpoint.state);
  for (std::size_t worker = 0; worker < checkpoint.differences.size(); ++worker) {
    const Checkpoint::Difference& difference = checkpoint.differences[worker];
    add(fmt::format("{}{}/", worker_prefix, worker), difference.model, difference.state);
  }
  return tensors;
}

ConstTensor tensor_in(ConstBytes values, const std::string& name, const nlohmann::json& entry) {
  const auto* const code = std::ranges::find(type_codes, entry.at("dtype").get<std::string>());
  const auto [begin, end] = entry.at("data_offsets").get<std::array<std::size_t, 2>>();
  if (code != type_codes.end() && begin <= end && end <= values.size()) {
    ConstTensor tensor(values.data() + begin, static_cast<DType>(code - type_codes.begin()), entry.at("shape"));
    check_tensor(tensor, name);
    if (tensor.size_bytes() == end - begin) return tensor;
  }
  throw Error(fmt::format("its header is wrong about '{}'", name));
}

/// Puts a tensor where its name in the file says.
void place_tensor(Checkpoint& checkpoint, std::string_view name, const ConstTensor& tensor) {
  NamedTensors* model = &checkpoint.model;
  NamedTensors* state = &checkpoint.state;
  if (!checkpoint.differences.empty() && name.starts_with(worker_prefix)) {
    const char* const last = name.data() + name.size();
    std::size_t worker = checkpoint.differences.size();
    const char* const end = std::from_chars(name.data() + worker_prefix.size(), last, worker).ptr;
    if (worker >= checkpoint.differences.size() || end == last || *end != '/') {
      throw Error(fmt::format("its header has no worker for '{}'", name));
    }
    model = &checkpoint.differences[worker].model;
    state = &checkpoint.differences[worker].state;
    name = {end + 1, last};
  }
  if (name.starts_with(state_prefix)) {
    state->emplace(name.substr(state_prefix.size()), tensor);
  } else {
    model->emplace(name, tensor);
  }
}

nlohmann::json metadata_of(const CheckpointFile& file) {
  nlohmann::json workers;
  for (const Checkpoint::Difference& difference : file.checkpoint.differences) {
    workers.push_back({{"notes", difference.notes}, {"missing_state", difference.missing_state}});
  }
  nlohmann::json metadata{{"poseidon_checkpoint", workers.empty() ? chiefs_version : workers_version},
                          {"step", std::to_string(file.checkpoint.step)},
                          {"facts", nlohmann::json(file.facts).dump()},
                          {"notes", nlohmann::json(file.checkpoint.notes).dump()},
                          {"plans", file.plans}};
  const auto [run, resumes, place] = file.origin;
  metadata["origin"] = nlohmann::json{{"run", run}, {"resumes", resumes}, {"place", place}}.dump();
  if (!workers.empty()) {
    metadata["workers"] = workers.dump();
    metadata["asynchronous"] = file.is_asynchronous ? "true" : "false";
  }
  return metadata;
}

Origin origin_in(const nlohmann::json& header) {
  const nlohmann::json& metadata = header.at("__metadata__");
  if (!metadata.contains("origin")) return {};
  const nlohmann::json origin = nlohmann::json::parse(metadata.at("origin").get<std::string>());
  return {origin.at("run"), origin.at("resumes"), origin.at("place")};
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const EncodedTensors& encoded) {
  out << text_of(encoded.header);
  for (const ConstBytes bytes : encoded.values) out << text_of(bytes);
  return out;
}

EncodedTensors encode_safetensors(TensorList tensors, std::string_view metadata) try {
  for (const auto& [name, tensor] : tensors) check_tensor(tensor, fmt::format("'{}'", name));
  // The widest types come first, which aligns all with no gap.
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& each) { return size_of(each.second.dtype); });
  std::vector<std::string> members;
  if (!metadata.empty()) members.push_back(fmt::format(R"("__metadata__":{})", metadata));
  EncodedTensors encoded;
  std::size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::size_t begin = std::exchange(offset, offset + tensor.size_bytes());
    const nlohmann::json entry{{"dtype", type_codes.at(static_cast<std::size_t>(tensor.dtype))},
                               {"shape", tensor.shape},
                               {"data_offsets", {begin, offset}}};
    members.push_back(nlohmann::json(name).dump() + ':' + entry.dump());
    encoded.values.push_back(bytes_of(tensor));
  }
  std::string header = fmt::format("{{{}}}", fmt::join(members, ","));
  header.resize((header.size() + 7) / 8 * 8, ' ');
  write_bytes(encoded.header, bytes_of(header));
  return encoded;
} catch (const nlohmann::json::exception& error) {
  throw Error(fmt::format("a tensor's name must be UTF-8: {}", error.what()));
}

EncodedTensors encode_unsealed(const CheckpointFile& file) try {
  // The checksum stands first, at a fixed place.
  const std::string metadata = R"({"crc32":"00000000",)" + metadata_of(file).dump().substr(1);
  return encode_safetensors(tensors_of(file.checkpoint), metadata);
} catch (const nlohmann::json::exception& error) {
  throw Error(fmt::format("a checkpoint's names and notes must be UTF-8: {}", error.what()));
}

void seal(EncodedTensors& checkpoint) {
  const std::string digits = checksum_digits(checkpoint.header, checkpoint.values);
  std::ranges::copy(bytes_of(digits), checkpoint.header.begin() + digits_at);
}

EncodedTensors encode_checkpoint(const CheckpointFile& file) {
  EncodedTensors encoded = encode_unsealed(file);
  seal(encoded);
  return encoded;
}

std::optional<Origin> read_origin(std::istream& file) try {
  nlohmann::json header;
  file.ignore(sizeof(std::uint64_t)) >> header;
  return origin_in(header);
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

void check_intact(ConstBytes bytes) {
  const std::string_view text = text_of(bytes);
  if (text.size() < digits_at + digit_count) throw DamagedCheckpoint(fmt::format("it has only {} bytes", text.size()));
  const std::string_view rest = text.substr(sizeof(std::uint64_t));
  if (!rest.starts_with(header_start)) throw DamagedCheckpoint("it does not start as a checkpoint does");
  if (text.substr(digits_at, digit_count) != checksum_digits(bytes, {}))
    throw DamagedCheckpoint("its checksum is wrong");
  // The checksum leaves out the header's length.
  const auto length = ByteReader(bytes).read<std::uint64_t>();
  const std::string_view header = rest.substr(0, length);
  // The parser would take a zero byte for the end.
  if (length > std::min(rest.size(), header.find('\0')) || length % 8 != 0 || !nlohmann::json::accept(header)) {
    throw DamagedCheckpoint("its header's length is wrong");
  }
}

CheckpointFile decode_checkpoint(ConstBytes bytes) try {
  const std::string_view text = text_of(ByteReader(bytes).read_bytes());
  const ConstBytes values = bytes.subspan(sizeof(std::uint64_t) + text.size());
  const nlohmann::json header = nlohmann::json::parse(text);
  const auto field = [&](const char* key) { return header.at("__metadata__").at(key).get<std::string>(); };
  const std::string version = field("poseidon_checkpoint");
  if (version != chiefs_version && version != workers_version) {
    throw Error(fmt::format("its format has version {}, and this Poseidon reads up to version {}; upgrade Poseidon",
                            version, workers_version));
  }
  CheckpointFile file{{nlohmann::json::parse(field("step"))}, nlohmann::json::parse(field("facts")), field("plans")};
  nlohmann::json::parse(field("notes")).get_to(file.checkpoint.notes);
  file.origin = origin_in(header);
  file.is_asynchronous = version == workers_version && field("asynchronous") == "true";
  for (const nlohmann::json& worker : nlohmann::json::parse(version == workers_version ? field("workers") : "[]")) {
    Checkpoint::Difference& difference = file.checkpoint.differences.emplace_back();
    worker.at("notes").get_to(difference.notes);
    worker.at("missing_state").get_to(difference.missing_state);
  }
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") place_tensor(file.checkpoint, name, tensor_in(values, name, entry));
  }
  return file;
} catch (const nlohmann::json::exception& error) {
  throw Error(fmt::format("its header is not that of a checkpoint: {}", error.what()));
}

}  // namespace poseidon

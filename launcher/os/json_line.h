// How psd_run's processes talk to one another: in JSON objects, one a line.
//
// Commands, paths and output need not be UTF-8, so each byte of a string travels as the character with its number.
// A marker opens the object, since the line may share its stream with other output.
#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

#include "launcher/os/descriptor.h"

namespace poseidon::launcher {

using Json = nlohmann::json;

std::string to_line(const Json& message);
/// An empty object if the line has no message.
Json from_line(std::string_view line);

/// For a peer that sends one message and then waits for the answer. Empty if none comes in time.
Json await_message(Reader& input, double patience_s);

}  // namespace poseidon::launcher

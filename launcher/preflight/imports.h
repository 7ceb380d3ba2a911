// Reads the import statements of Python source.
#pragma once

#include <string_view>

#include "launcher/os/text.h"

namespace poseidon::launcher {

/// The modules that Python source may import, as in "a.b" and "..c". `from a import b` gives "a" and "a.b", since b may
/// be a module. It only reads statements, so it finds no module whose name is computed.
Words imports_of(std::string_view source);

}  // namespace poseidon::launcher

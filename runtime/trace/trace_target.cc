#include "runtime/trace/trace_target.h"

#include <fstream>

#include "core/settings/config_value.h"

namespace poseidon {

TraceTarget::TraceTarget(const std::string& path)
    : complaint_("cannot write the trace to " + excerpt(path)), file_(path, complaint_) {
  check_replaceable();
}

void TraceTarget::save(const Trace& trace) const {
  check_replaceable();  // The program may have saved its weights there.
  file_.write([&](std::ostream& out) { write_trace(trace, out); });
}

void TraceTarget::check_replaceable() const {
  std::error_code is_absent;
  if (file_size(path(), is_absent) == 0 || is_absent) return;
  std::string start(trace_start.size(), '\0');
  std::ifstream(path()).read(start.data(), std::ssize(start));
  if (start != trace_start) throw Error(complaint_ + ": that would replace a file that is not a trace");
}

}  // namespace poseidon

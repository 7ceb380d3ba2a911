#include "runtime/trace/trace_target.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include "core/settings/config_value.h"

namespace poseidon {

TraceTarget::TraceTarget(std::string path) : as_given_(std::move(path)) {
  std::error_code error;
  path_ = std::filesystem::weakly_canonical(std::filesystem::absolute(as_given_), error);
  if (error) refuse(error.message());
  check_replaceable();
  if (!std::ofstream(draft_path())) give_up_draft();
  unlink(draft_path().c_str());
}

void TraceTarget::save(const Trace& trace) const {
  check_replaceable();  // The program may have saved its weights there.
  std::ofstream draft(draft_path());
  write_trace(trace, draft);
  draft.close();
  if (!draft || rename(draft_path().c_str(), path_.c_str()) != 0) give_up_draft();
}

void TraceTarget::check_replaceable() const {
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::symlink_status(path_, error);
  if (!exists(status)) return;
  if (!is_regular_file(status)) refuse("it is not a regular file");
  std::string start(trace_start.size(), '\0');
  std::ifstream(path_).read(start.data(), std::ssize(start));
  if (start != trace_start && file_size(path_, error) != 0) refuse("that would replace a file that is not a trace");
}

std::string TraceTarget::draft_path() const { return fmt::format("{}.{}.part", path_.string(), getpid()); }

void TraceTarget::refuse(const std::string& cause) const {
  throw Error(fmt::format("cannot write the trace to {}: {}", excerpt(as_given_), cause));
}

void TraceTarget::give_up_draft() const {
  const std::string cause = std::generic_category().message(errno);
  unlink(draft_path().c_str());
  refuse(cause);
}

}  // namespace poseidon

#include "launcher/os/job_folder.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poseidon/error.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "launcher/os/text.h"
#include "launcher/os/token.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;

fs::path user_folder() {
  std::error_code error;
  const fs::path temporary = fs::temp_directory_path(error);
  if (error) throw Error("the temporary folder, which TMPDIR names, cannot be used: " + error.message());
  fs::path folder = fs::absolute(temporary) / fmt::format("poseidon-{}", geteuid());
  const std::string what = "cannot make " + shell_quote(folder.string());
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw_errno(what);
  struct stat status {};
  lstat(folder.c_str(), &status);
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw Error(fmt::format("{} must be a folder that only you can open; remove it, or set TMPDIR",
                            shell_quote(folder.string())));
  }
  return folder;
}

int open_folder(const fs::path& folder) { return open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); }

}  // namespace

JobFolder::JobFolder() : path_((user_folder() / "job-XXXXXX").string()) {
  running_jobs();
  if (mkdtemp(path_.data()) == nullptr) throw_errno("cannot make a temporary folder");
  lock_ = Descriptor(open_folder(path_), "cannot open a temporary folder");
  flock(lock_.get(), LOCK_EX);
}

JobFolder::~JobFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string JobFolder::write(const std::string& name, std::string_view text) const {
  std::string path = path_ + '/' + name;
  write_file(path, text, "cannot write " + shell_quote(path), S_IRUSR | S_IWUSR);
  return path;
}

std::string users_own_token() {
  const fs::path path = user_folder() / "token";
  const JobFolder drafts;
  // Of several that start at once, the first to link its file decides.
  if (link(drafts.write("token", job_token("")).c_str(), path.c_str()) != 0 && errno != EEXIST) {
    throw_errno("cannot make " + shell_quote(path.string()));
  }
  return job_token(first_line_of(path));
}

std::vector<RunningJob> running_jobs() {
  std::vector<RunningJob> jobs;
  for (const fs::directory_entry& entry : fs::directory_iterator(user_folder())) {
    // A folder is locked before it is published.
    const Json job = from_line(first_line_of(entry.path() / "job"));
    const Descriptor folder(open_folder(entry.path()));
    if (job.empty() || !folder) continue;
    if (std::error_code ignored; flock(folder.get(), LOCK_SH | LOCK_NB) == 0) {
      fs::remove_all(entry.path(), ignored);
    } else {
      jobs.emplace_back(job).path = entry.path();
    }
  }
  std::ranges::sort(jobs, {}, &RunningJob::master_address);
  return jobs;
}

}  // namespace poseidon::launcher

#include "launcher/job/rendezvous.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "launcher/os/descriptor.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/json_line.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"

namespace poseidon::launcher {
namespace {

std::string notice_path(const std::string& folder) { return folder + "/poseidon-chief"; }

}  // namespace

std::size_t Meeting::leader() const { return std::ranges::find(roles, Role::worker) - roles.begin(); }

std::string Meeting::summary() const {
  std::string letters;
  for (const Role role : roles) letters += name_of(role).front();
  return fmt::format("{} from {} to {}, which 'servers', 'roles' or the command makes {} (w works, s serves)",
                     count_of(tasks.size(), "task"), tasks.front(), tasks.back(), letters);
}

Cluster Meeting::cluster() const {
  Words hosts;
  for (std::string name : tasks) {
    std::ranges::replace(name, ' ', '-');
    hosts.push_back(hosts.size() == leader() ? this_host : "poseidon-" + name);
  }
  return cluster_of(hosts, roles);
}

std::string token_advice() {
  return "Tasks on several machines need the same secret in POSEIDON_TOKEN; make one with `openssl rand -hex 16`";
}

MeetingKey MeetingKey::of(const Meeting& meeting, const Environment& environment) {
  if (const std::string given = value_of(environment, token_variable); !given.empty()) {
    if (given == read_token_of(given))
      throw Error("POSEIDON_TOKEN holds a token that can only read. " + token_advice());
    return {job_token(given), true};
  }
  if (!meeting.is_local) throw Error("there is no token. " + token_advice());
  return {users_own_token()};
}

void Notice::post(const std::string& folder) const {
  const std::string what = "cannot write in the meeting folder " + shell_quote(folder);
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string draft = fmt::format("{}.{}.{}", notice_path(folder), hostname, getpid());
  const std::string line = Fields{{"hostname", hostname}, {"port", std::to_string(port)}}.add_each("ip", ips).line();
  {
    const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666), what);
    if (!write_all(file.get(), line)) throw_errno(what);
  }
  if (rename(draft.c_str(), notice_path(folder).c_str()) != 0) throw_errno(what);
}

std::optional<Notice> Notice::read(const std::string& folder) {
  std::ifstream file(notice_path(folder));
  std::string line;
  std::getline(file, line);
  const Fields fields = Fields::from_line(line);
  if (!fields.has("ip")) return std::nullopt;
  return Notice{fields.text("hostname"), fields.all("ip"), static_cast<int>(fields.number("port"))};
}

void Notice::remove(const std::string& folder) { unlink(notice_path(folder).c_str()); }

}  // namespace poseidon::launcher

// HTTP between the master and those who ask it. Every request carries a token, and none has a body.
#pragma once

#include <functional>
#include <string>

#include "launcher/job/cluster.h"
#include "launcher/net/network.h"
#include "launcher/os/job_folder.h"
#include "launcher/os/json_line.h"

namespace poseidon::launcher {

/// The tokens that let a request in.
struct HttpTokens {
  Words from_anywhere;
  /// Such a token can do more than read, so nobody is led to send it over a network.
  std::string from_this_machine;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HttpTokens, from_anywhere, from_this_machine)

struct HttpResponse {
  int status = 0;  ///< 0 if no answer came.
  std::string body{};
  std::string type = "text/plain; charset=utf-8";
};

struct HttpService {
  HttpTokens tokens;
  /// Gets the path of each GET that is small, well formed, and has a token.
  std::function<HttpResponse(std::string_view path)> answer;
};

/// Serves for as long as `goes_on`, which is asked each second, and whenever `watched` is readable.
void serve_http(const Listener& listener, HttpService service, int watched, const std::function<bool()>& goes_on);

HttpResponse ask_master(const Endpoint& master, const std::string& token, const std::string& path);

/// The address and the token may be empty for a job that this user started on this host.
RunningJob find_job(const std::string& master_address, const std::string& token);

/// Returns the status as "table", "json" or "prometheus". With "token", it is the job's read token.
std::string job_status(const std::string& format, const std::string& master_address, const std::string& token);

}  // namespace poseidon::launcher

// HTTP between the master and those who ask it. Every request carries a token, and none has a body.
#pragma once

#include <functional>
#include <string>

#include "launcher/job/cluster.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

struct HttpRequest {
  std::string method;
  std::string path;
};

/// The tokens that let a request in.
struct HttpTokens {
  Words from_anywhere;
  /// Such a token can do more than read, so nobody is led to send it over a network.
  std::string from_this_machine;
};

struct HttpResponse {
  int status = 0;  ///< 0 if no answer came. The body then says why.
  std::string body{};
  std::string type = "text/plain; charset=utf-8";
};

/// Serves on threads of its own until the process ends, at the given port, or at a free one if that is taken.
/// Returns the port. `answer` sees only requests that are small, well formed, and have a token.
int start_http_server(const Endpoint& wanted, HttpTokens tokens,
                      std::function<HttpResponse(const HttpRequest&)> answer);

HttpResponse ask_master(const Endpoint& master, const std::string& token, const std::string& path);

}  // namespace poseidon::launcher

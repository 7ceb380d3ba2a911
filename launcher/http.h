// HTTP between the master and those who ask it. Every request carries the job's token, and none has a body.
#pragma once

#include <functional>
#include <string>

#include "launcher/cluster.h"
#include "launcher/fields.h"

namespace poseidon::launcher {

struct HttpRequest {
  std::string method;
  std::string path;
  Fields query{};
};

struct HttpResponse {
  int status = 0;  ///< 0 if no answer came. The body then says why.
  std::string body{};
  std::string type = "text/plain; charset=utf-8";
};

/// Serves on threads of its own until the process ends, at the given port, or at a free one if that is taken.
/// Returns the port. `answer` sees only requests that are small, well formed, and have the token.
int start_http_server(const Endpoint& wanted, std::string token,
                      std::function<HttpResponse(const HttpRequest&)> answer);

HttpResponse ask_master(const Endpoint& master, const std::string& token, const HttpRequest& request, int patience_s);

}  // namespace poseidon::launcher

// HTTP between the master and those who ask it. Every request carries a token, and none has a body.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "launcher/job/cluster.h"
#include "launcher/net/network.h"
#include "launcher/os/json_line.h"

struct event_base;
struct evhttp;
struct evhttp_request;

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

class HttpServer {
 public:
  /// Gets the path of each GET that is small, well formed, and has a token.
  using Answer = std::function<HttpResponse(std::string_view path)>;

  /// Listens at the given port, or at a free one if that is taken.
  HttpServer(const Endpoint& wanted, HttpTokens tokens, Answer answer);

  [[nodiscard]] int port() const { return listener_.port(); }
  /// Returns after a second at the latest.
  void serve_until_readable(int descriptor);

 private:
  HttpResponse respond(evhttp_request* request) const;

  Listener listener_;
  HttpTokens tokens_;
  Answer answer_;
  std::shared_ptr<event_base> loop_;
  std::unique_ptr<evhttp, void (*)(evhttp*)> http_;
};

HttpResponse ask_master(const Endpoint& master, const std::string& token, const std::string& path);

}  // namespace poseidon::launcher

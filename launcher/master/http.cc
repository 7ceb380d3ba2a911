#include "launcher/master/http.h"

#include <fmt/core.h>
#include <httplib.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <thread>

#include "core/base/clock.h"
#include "launcher/net/network.h"
#include "launcher/os/descriptor.h"
#include "launcher/os/token.h"

namespace poseidon::launcher {
namespace {

constexpr std::size_t max_request_bytes = 8192;
constexpr double request_s = 2;

/// Of the request that this thread answers.
thread_local bool is_from_this_machine = false;

/// Open to the library's call, whose arguments changed in its version 0.18.
template <class Base>
class Processor : public Base {
 protected:
  void process(httplib::Stream& stream) {
    bool closed = false;
    if constexpr (requires { this->process_request(stream, true, closed, nullptr); }) {
      this->process_request(stream, true, closed, nullptr);
    } else {
      this->process_request(stream, "", 0, "", 0, true, closed, nullptr);
    }
  }
};

/// The library reads headers of any size for any length of time, before it shows them to anyone. This gives it a
/// request only once all of that has come, within limits.
class BoundedServer final : public Processor<httplib::Server> {
  bool process_and_close_socket(socket_t socket) override {
    Reader connection{Descriptor(socket)};
    const SocketEnds ends = ends_of(socket);
    is_from_this_machine = ends.theirs == ends.mine || Address{"", ends.theirs}.is_loopback();
    std::string request;
    std::size_t end = std::string::npos;
    const auto start = Clock::now();
    const auto more_comes = [&] {
      const double left_s = request_s - seconds_since(start);
      return !connection.ended() && left_s > 0 && wait_readable(socket, left_s);
    };
    while (end == std::string::npos && request.size() <= max_request_bytes && more_comes()) {
      end = (request += connection.take()).find("\r\n\r\n");
    }
    if (connection.ended()) return false;
    const bool too_large = std::min(end, request.size()) > max_request_bytes;
    write_all(socket, too_large                  ? refusal("431 Request Header Fields Too Large")
                      : end == std::string::npos ? refusal("408 Request Timeout")
                                                 : respond(request.substr(0, end + 4)));
    // To close with bytes unread would reset the connection, and take the answer with it.
    shutdown(socket, SHUT_WR);
    while (more_comes()) connection.take();
    return true;
  }

  static std::string refusal(std::string_view status) {
    return fmt::format("HTTP/1.1 {}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", status);
  }

  std::string respond(const std::string& request) {
    httplib::detail::BufferStream stream;
    stream.write(request.data(), request.size());
    process(stream);
    return stream.get_buffer().substr(request.size());
  }
};

HttpResponse screen(const httplib::Request& request, const HttpTokens& tokens,
                    const std::function<HttpResponse(const HttpRequest&)>& answer) {
  const std::string length = request.get_header_value("Content-Length");
  if (request.has_header("Transfer-Encoding") || (!length.empty() && length != "0"))
    return {413, "no request has a body\n"};
  const auto is_given = [&](const std::string& token) {
    return is_same_secret(request.get_header_value("Authorization"), "Bearer " + token);
  };
  if (std::ranges::none_of(tokens.from_anywhere, is_given) &&
      !(is_from_this_machine && is_given(tokens.from_this_machine))) {
    return {401,
            "this needs the header \"Authorization: Bearer TOKEN\", with the token that `psd_run --status=token` "
            "prints\n"};
  }
  return answer({request.method, request.path});
}

}  // namespace

int start_http_server(const Endpoint& wanted, HttpTokens tokens,
                      std::function<HttpResponse(const HttpRequest&)> answer) {
  auto server = std::make_shared<BoundedServer>();
  server->new_task_queue = [] { return new httplib::ThreadPool(32); };
  // The library's own choice, SO_REUSEPORT, would let two jobs' masters share one port.
  socket_t listener = -1;
  server->set_socket_options([&listener](socket_t socket) {
    const int yes = 1;
    setsockopt(listener = socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  });
  server->set_pre_routing_handler(
      [tokens = std::move(tokens), answer = std::move(answer)](const auto& request, auto& response) {
        const HttpResponse reply = screen(request, tokens, answer);
        response.status = reply.status;
        response.set_content(reply.body, reply.type);
        if (reply.status == 401) response.set_header("WWW-Authenticate", "Bearer");
        return httplib::Server::HandlerResponse::Handled;
      });
  int port = wanted.port;
  if (!server->bind_to_port(wanted.host, port)) port = server->bind_to_any_port(wanted.host);
  if (port <= 0) throw Error(fmt::format("cannot listen on {}", wanted.host));
  listen(listener, SOMAXCONN);  // The library's backlog is 5.
  constexpr int idle_s = 60;    // For so long, a caller that sends nothing takes no thread.
  setsockopt(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &idle_s, sizeof(idle_s));
  std::thread([server] { server->listen_after_bind(); }).detach();
  return port;
}

HttpResponse ask_master(const Endpoint& master, const std::string& token, const std::string& path) {
  constexpr int patience_s = 5;
  httplib::Client client(master.host, master.port);
  client.set_connection_timeout(patience_s);
  client.set_read_timeout(patience_s);
  client.set_write_timeout(patience_s);
  client.set_bearer_token_auth(token);
  const httplib::Result result = client.Get(path);
  return result ? HttpResponse{result->status, result->body} : HttpResponse{0, httplib::to_string(result.error())};
}

}  // namespace poseidon::launcher

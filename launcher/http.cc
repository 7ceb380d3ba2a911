#include "launcher/http.h"

#include <fmt/core.h>
#include <httplib.h>

#include <thread>

#include "core/clock.h"
#include "launcher/descriptor.h"
#include "launcher/token.h"

namespace poseidon::launcher {
namespace {

constexpr std::size_t max_request_bytes = 8192;
constexpr double request_s = 2;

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

HttpResponse screen(const httplib::Request& request, const std::string& token,
                    const std::function<HttpResponse(const HttpRequest&)>& answer) {
  const std::string length = request.get_header_value("Content-Length");
  if (request.has_header("Transfer-Encoding") || (!length.empty() && length != "0"))
    return {413, "no request has a body\n"};
  if (!is_same_secret(request.get_header_value("Authorization"), "Bearer " + token)) {
    return {401, "this needs the job's token, in the header \"Authorization: Bearer TOKEN\"\n"};
  }
  HttpRequest plain{request.method, request.path};
  for (const auto& [key, value] : request.params) plain.query.add(key, value);
  try {
    return answer(plain);
  } catch (const Error& error) {
    return {400, fmt::format("{}\n", error.what())};
  }
}

}  // namespace

int start_http_server(const Endpoint& wanted, std::string token,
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
      [token = std::move(token), answer = std::move(answer)](const auto& request, auto& response) {
        const HttpResponse reply = screen(request, token, answer);
        response.status = reply.status;
        response.set_content(reply.body, reply.type);
        if (reply.status == 401) response.set_header("WWW-Authenticate", "Bearer");
        return httplib::Server::HandlerResponse::Handled;
      });
  int port = wanted.port;
  if (!server->bind_to_port(wanted.host, port)) port = server->bind_to_any_port(wanted.host);
  if (port <= 0) throw Error(fmt::format("cannot listen on {}", wanted.host));
  listen(listener, SOMAXCONN);  // The library's backlog is 5, and all ranks report at once.
  std::thread([server] { server->listen_after_bind(); }).detach();
  return port;
}

HttpResponse ask_master(const Endpoint& master, const std::string& token, const HttpRequest& request, int patience_s) {
  httplib::Client client(master.host, master.port);
  client.set_connection_timeout(patience_s);
  client.set_read_timeout(patience_s);
  client.set_write_timeout(patience_s);
  client.set_bearer_token_auth(token);
  httplib::Params query;
  for (const auto& [key, value] : request.query.pairs()) query.emplace(key, value);
  const httplib::Result result = request.method == "POST"
                                     ? client.Post(httplib::append_query_params(request.path, query))
                                     : client.Get(request.path);
  return result ? HttpResponse{result->status, result->body} : HttpResponse{0, httplib::to_string(result.error())};
}

}  // namespace poseidon::launcher

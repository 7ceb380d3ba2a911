#include "launcher/master/http.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

namespace poseidon::launcher {
namespace {

constexpr int most_request_bytes = 8192;
constexpr timeval request_patience{2, 0};

/// libevent's own limits hold neither for a caller that trickles its request, nor for an endless line in a body.
bufferevent* bounded_connection(event_base* loop, void* /*unused*/) {
  const auto expire = [](int /*descriptor*/, short /*what*/, void* pointer) {
    auto* const connection = static_cast<bufferevent*>(pointer);
    const bool is_answering = evbuffer_get_length(bufferevent_get_output(connection)) > 0;
    if (!is_answering) bufferevent_trigger_event(connection, BEV_EVENT_READING | BEV_EVENT_TIMEOUT, 0);
    bufferevent_decref(connection);
  };
  bufferevent* const connection = bufferevent_socket_new(loop, -1, BEV_OPT_CLOSE_ON_FREE);
  bufferevent_setwatermark(connection, EV_READ, 0, most_request_bytes + 1);
  bufferevent_incref(connection);
  event_base_once(loop, -1, EV_TIMEOUT, expire, connection, &request_patience);
  return connection;
}

HttpResponse respond(const HttpService& service, evhttp_request* request) {
  const char* const header = evhttp_find_header(evhttp_request_get_input_headers(request), "Authorization");
  const std::string_view given = header != nullptr ? header : "";
  const auto is_given = [&](const std::string& token) {
    const std::string wanted = "Bearer " + token;
    return given.size() == wanted.size() && CRYPTO_memcmp(given.data(), wanted.data(), wanted.size()) == 0;
  };
  const SocketEnds ends =
      ends_of(bufferevent_getfd(evhttp_connection_get_bufferevent(evhttp_request_get_connection(request))));
  const bool is_from_this_machine = ends.theirs == ends.mine || Address{"", ends.theirs}.is_loopback();
  if (std::ranges::none_of(service.tokens.from_anywhere, is_given) &&
      !(is_from_this_machine && is_given(service.tokens.from_this_machine))) {
    return {401,
            "this needs the header \"Authorization: Bearer TOKEN\", with the token that `psd_run --status=token` "
            "prints\n"};
  }
  if (evhttp_request_get_command(request) != EVHTTP_REQ_GET) return {405, "the method must be GET\n"};
  const char* const path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
  return service.answer(path != nullptr ? path : "");
}

void reply(evhttp_request* request, const HttpResponse& response) {
  evkeyvalq* const headers = evhttp_request_get_output_headers(request);
  evhttp_add_header(headers, "Content-Type", response.type.c_str());
  evhttp_add_header(headers, "Connection", "close");
  if (response.status == 401) evhttp_add_header(headers, "WWW-Authenticate", "Bearer");
  evbuffer_add(evhttp_request_get_output_buffer(request), response.body.data(), response.body.size());
  evhttp_send_reply(request, response.status, nullptr, nullptr);
}

}  // namespace

void serve_http(const Listener& listener, HttpService service, int watched, const std::function<bool()>& goes_on) {
  const std::shared_ptr<event_base> loop(event_base_new(), event_base_free);
  const std::shared_ptr<evhttp> http(evhttp_new(loop.get()), evhttp_free);
  evhttp_set_max_headers_size(http.get(), most_request_bytes);
  evhttp_set_max_body_size(http.get(), 0);
  evhttp_set_timeout_tv(http.get(), &request_patience);
  evhttp_set_bevcb(http.get(), bounded_connection, nullptr);
  // Nobody reads the master's stderr, which the warnings about a flood of callers would fill.
  event_set_log_callback([](int /*severity*/, const char* /*text*/) {});
  const auto serve = [](evhttp_request* request, void* served) {
    reply(request, respond(*static_cast<HttpService*>(served), request));
  };
  evhttp_set_gencb(http.get(), serve, &service);
  if (evhttp_accept_socket(http.get(), dup(listener.descriptor())) != 0) throw_errno("cannot serve HTTP");

  const timeval patience{1, 0};
  const auto stop = [](int /*descriptor*/, short /*what*/, void* base) {
    event_base_loopbreak(static_cast<event_base*>(base));
  };
  while (goes_on()) {
    event_base_once(loop.get(), watched, EV_READ, stop, loop.get(), &patience);
    event_base_dispatch(loop.get());
  }
}

HttpResponse ask_master(const Endpoint& master, const std::string& token, const std::string& path) {
  const std::shared_ptr<event_base> loop(event_base_new(), event_base_free);
  const std::shared_ptr<evhttp_connection> connection(
      evhttp_connection_base_new(loop.get(), nullptr, master.host.c_str(), static_cast<std::uint16_t>(master.port)),
      evhttp_connection_free);
  evhttp_connection_set_timeout(connection.get(), 5);
  const auto take = [](evhttp_request* answer, void* result) {
    if (answer == nullptr) return;
    evbuffer* const buffer = evhttp_request_get_input_buffer(answer);
    std::string body(evbuffer_get_length(buffer), '\0');
    evbuffer_remove(buffer, body.data(), body.size());
    *static_cast<HttpResponse*>(result) = {evhttp_request_get_response_code(answer), body};
  };
  HttpResponse response;
  evhttp_request* const request = evhttp_request_new(take, &response);
  evkeyvalq* const headers = evhttp_request_get_output_headers(request);
  evhttp_add_header(headers, "Host", master.host.c_str());
  evhttp_add_header(headers, "Authorization", ("Bearer " + token).c_str());
  evhttp_add_header(headers, "Connection", "close");
  evhttp_make_request(connection.get(), request, EVHTTP_REQ_GET, path.c_str());
  event_base_dispatch(loop.get());
  return response;
}

}  // namespace poseidon::launcher

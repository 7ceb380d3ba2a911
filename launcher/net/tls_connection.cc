#include "launcher/net/tls_connection.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <poseidon/error.h>
#include <sys/socket.h>

#include <array>

#include "core/base/clock.h"
#include "launcher/net/network.h"
#include "launcher/os/stop_signal.h"
#include "launcher/os/text.h"
#include "launcher/os/token.h"

namespace poseidon::launcher {
namespace {

unsigned give_key(SSL* tls, const char* /*identity*/, unsigned char* key, unsigned room) {
  const std::string& ours = *static_cast<const std::string*>(SSL_get_app_data(tls));
  return static_cast<unsigned>(ours.copy(reinterpret_cast<char*>(key), room));
}

unsigned give_identity_and_key(SSL* tls, const char* /*hint*/, char* identity, unsigned identity_room,
                               unsigned char* key, unsigned room) {
  identity[std::string_view("poseidon").copy(identity, identity_room - 1)] = '\0';
  return give_key(tls, identity, key, room);
}

/// It has no certificate and trusts none, so a handshake can succeed only by the key.
SSL_CTX* tls_context() {
  static SSL_CTX* const context = [] {
    SSL_CTX* const made = SSL_CTX_new(TLS_method());
    // A key that comes by these callbacks is one for SHA-256.
    if (made == nullptr || SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) != 1 ||
        SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") != 1) {
      throw Error("this OpenSSL does not offer TLS 1.3");
    }
    SSL_CTX_set_psk_client_callback(made, give_identity_and_key);
    SSL_CTX_set_psk_server_callback(made, give_key);
    SSL_CTX_set_num_tickets(made, 0);  // So nothing follows the handshake unasked.
    SSL_CTX_set_mode(made, SSL_MODE_RELEASE_BUFFERS);
    return made;
  }();
  return context;
}

}  // namespace

TlsConnection::TlsConnection(Descriptor socket, std::string_view token, std::string_view purpose, bool is_caller)
    : reader_(std::move(socket)),
      key_(std::make_unique<std::string>(derive_secret(token, purpose))),
      tls_(SSL_new(tls_context()), SSL_free) {
  if (!tls_) throw Error("OpenSSL cannot start a connection");
  send_at_once(descriptor());
  SSL_set_app_data(tls_.get(), key_.get());
  // OpenSSL works in memory, so it never waits, and holds nothing that a poll of the socket would miss.
  SSL_set_bio(tls_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  if (is_caller) SSL_set_verify(tls_.get(), SSL_VERIFY_PEER, nullptr);
  is_caller ? SSL_set_connect_state(tls_.get()) : SSL_set_accept_state(tls_.get());
  decrypt();
}

void TlsConnection::post(const Json& message) { posted_ += to_line(message); }

bool TlsConnection::flush() {
  if (std::size_t taken = 0; is_trusted_ && !posted_.empty()) {
    SSL_write_ex(tls_.get(), posted_.data(), posted_.size(), &taken);
    posted_.clear();
  }
  BIO* const output = SSL_get_wbio(tls_.get());
  char* bytes = nullptr;
  if (const long size = BIO_get_mem_data(output, &bytes); size > 0) {
    encrypted_.append(bytes, size);
    BIO_reset(output);
  }
  while (!encrypted_.empty()) {
    const ssize_t sent = ::send(descriptor(), encrypted_.data(), encrypted_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno == EAGAIN) return false;
    encrypted_.erase(0, sent < 0 ? encrypted_.size() : sent);  // `take` finds that the connection has ended.
  }
  return true;
}

void TlsConnection::send(const Json& message) {
  post(message);
  while (!flush() && stop_signal() == 0) {
    std::array<pollfd, 2> polled{{{descriptor(), POLLOUT, 0}, {stop_descriptor(), POLLIN, 0}}};
    poll(polled.data(), polled.size(), -1);
  }
}

void TlsConnection::decrypt() {
  ERR_clear_error();
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> chunk;
  int size = 0;
  while ((size = SSL_read(tls_.get(), chunk.data(), chunk.size())) > 0) open_line_.append(chunk.data(), size);
  const bool has_failed = SSL_get_error(tls_.get(), size) != SSL_ERROR_WANT_READ;
  if (has_failed && !is_trusted_) {
    // Whoever is called may be called by mistake, in any protocol.
    has_other_token_ =
        SSL_is_server(tls_.get()) == 0 || ERR_GET_REASON(ERR_peek_error()) == SSL_R_BINDER_DOES_NOT_VERIFY;
  }
  if (SSL_is_init_finished(tls_.get()) == 1) is_trusted_ = true;
  flush();
  if (has_failed) close();
}

void TlsConnection::receive() {
  const std::string bytes = reader_.take();
  BIO_write(SSL_get_rbio(tls_.get()), bytes.data(), static_cast<int>(bytes.size()));
  if (!bytes.empty()) decrypt();
  flush();
}

std::vector<Json> TlsConnection::take() {
  receive();
  std::vector<Json> heard;
  for (const std::string& line : take_whole_lines(open_line_)) heard.push_back(from_line(line));
  return heard;
}

Json TlsConnection::take_first() {
  receive();
  const std::string line = open_line_.substr(0, open_line_.find('\n') + 1);
  open_line_.erase(0, line.size());
  return from_line(line);
}

Json TlsConnection::await(double patience_s) {
  Json message;
  for (const auto start = Clock::now(); message.empty() && !ended() && stop_signal() == 0; message = take_first()) {
    if (seconds_since(start) > patience_s) break;
    wait_readable(std::array{descriptor(), stop_descriptor()}, patience_s - seconds_since(start));
  }
  return message;
}

}  // namespace poseidon::launcher

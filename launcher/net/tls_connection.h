// Messages over TLS 1.3 with a pre-shared key. Only two sides that have the same token, and call for the same purpose,
// can read or write them. The token itself is never sent.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/os/json_line.h"

struct ssl_st;

namespace poseidon::launcher {

class TlsConnection {
 public:
  TlsConnection(Descriptor socket, std::string_view token, std::string_view purpose, bool is_caller);

  /// Negative once it has ended.
  [[nodiscard]] int descriptor() const { return reader_.descriptor(); }
  [[nodiscard]] bool ended() const { return reader_.ended(); }
  /// Whether it has ended with an error of the connection.
  [[nodiscard]] bool broke() const { return reader_.broke(); }
  /// Whether the other side has proved that it has the token.
  [[nodiscard]] bool is_trusted() const { return is_trusted_; }
  /// Whether it has ended because the other side could not.
  [[nodiscard]] bool has_other_token() const { return has_other_token_; }

  /// Queues a message, which leaves only once the other side is trusted.
  void post(const Json& message);
  /// Never waits. Returns false if the socket has no room for all that could leave now.
  bool flush();
  /// Posts, and waits for room, unless this process is being stopped.
  void send(const Json& message);
  /// Never waits. It also carries the handshake on.
  std::vector<Json> take();
  /// The same for one message. Empty if none has come.
  Json take_first();
  /// Waits for one message for at most that long, unless the connection ends or psd_run is stopped.
  Json await(double patience_s);
  void close() { reader_ = {}; }

 private:
  void receive();
  void decrypt();

  Reader reader_;
  std::unique_ptr<std::string> key_;  ///< OpenSSL keeps its address.
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
  std::string posted_;
  std::string encrypted_;
  std::string open_line_;
  bool is_trusted_ = false;
  bool has_other_token_ = false;
};

}  // namespace poseidon::launcher

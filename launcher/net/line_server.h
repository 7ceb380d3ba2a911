#pragma once

#include <functional>
#include <map>
#include <string>

#include "launcher/net/network.h"
#include "launcher/net/tls_connection.h"

namespace poseidon::launcher {

/// Takes any number of TlsLines on a free port of one address, and never waits for one.
class LineServer {
 public:
  /// A line's number is free for another once the line has ended.
  using Visit = std::function<void(int number, TlsLine& line, std::vector<Fields> heard)>;

  LineServer(const std::string& ip, std::string token, std::string purpose);

  [[nodiscard]] int port() const { return listener_.port(); }
  /// Readable when `serve` has work to do.
  [[nodiscard]] int descriptor() const { return poller_.get(); }
  /// Visits each trusted line on which something has come, or that has ended.
  void serve(const Visit& visit);
  /// What the line has no room for leaves in a later `serve`.
  void send(int number, const Fields& fields);

 private:
  void watch(int operation, int socket, bool has_unsent) const;
  void accept_line();

  Listener listener_;
  std::string token_;
  std::string purpose_;
  Descriptor poller_;
  std::map<int, TlsLine> lines_;
};

}  // namespace poseidon::launcher

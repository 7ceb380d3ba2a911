// This host's names and addresses, and whether it reaches another's.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/base/hostname.h"
#include "launcher/os/json_line.h"
#include "launcher/os/text.h"

namespace poseidon::launcher {

struct Address {
  std::string interface;
  std::string ip;
  int prefix = 0;

  /// As in "eth0/10.0.0.7/24".
  [[nodiscard]] std::string text() const;

  [[nodiscard]] bool is_ipv4() const;
  [[nodiscard]] bool is_loopback() const;
  /// As in "10.0.0.0/24". For IPv4 only.
  [[nodiscard]] std::string subnet() const;
  /// `network` is an interface's name or a subnet.
  [[nodiscard]] bool is_on(const std::string& network) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Address, interface, ip, prefix)

/// Whether it is an IPv4 address that another host could call.
bool is_outer_ipv4(const std::string& host);

/// Of the interfaces that are up.
std::vector<Address> own_addresses();
/// The first that is on one of the networks.
std::optional<Address> address_on(const std::vector<Address>& addresses, const Words& networks);

/// Those of the hosts that are this one. Names are looked up for at most `lookup_s` in all.
std::set<std::string> own_names_among(const Words& hosts, double lookup_s);

/// Empty if the name does not resolve within a few seconds.
Words ipv4_addresses_of(const std::string& host);

/// With port 0, the system chooses one. It never blocks.
class Listener {
 public:
  explicit Listener(const std::string& ip, int port = 0);
  /// Empty if nobody calls.
  [[nodiscard]] Descriptor accept() const;
  [[nodiscard]] int descriptor() const { return socket_.get(); }
  [[nodiscard]] int port() const { return port_; }

 private:
  Descriptor socket_;
  int port_ = 0;
};

/// One that is free on all of this host's addresses.
int free_port();

/// Empty, with the cause in errno, if no connection could be made in time. The default is enough for the third attempt.
Descriptor connect_to(const std::string& ip, int port, int patience_s = 4);

/// Makes the connection break once the other host has been out of reach for a little longer than that.
void keep_alive(int socket, double timeout_s);
void send_at_once(int socket);

struct SocketEnds {
  std::string mine;
  std::string theirs;
};
SocketEnds ends_of(int socket);

}  // namespace poseidon::launcher

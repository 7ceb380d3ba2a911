// bench_relay DELAY_MS LOSS_PERCENT TAP_A TAP_B [TAP_A TAP_B]...: makes a test host's link long, where the kernel has
// no netem. It copies the frames between the two taps of each pair, late. Those from A to B may be lost.
//
// It takes TCP's packets as the kernel holds them, many to a frame, since one by one they would need a whole core at
// 1 Gbit/s. Each is still lost on its own: the frame is then cut in two around it.
#include <arpa/inet.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <system_error>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Frame = std::vector<char>;

/// The start of a frame that holds many TCP packets. The first members are `virtio_net_hdr`, whose header is not C++.
struct Headers {
  static constexpr std::uint8_t many_packets = 1;

  std::uint8_t flags;
  std::uint8_t kind;
  std::uint16_t header_bytes;
  std::uint16_t packet_bytes;
  std::array<std::uint16_t, 2> checksum_place;
  std::array<char, ETH_HLEN> ethernet;
  iphdr ip;
  tcphdr tcp;
};

int open_tap(const std::string& name) {
  ifreq request{};
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (tap < 0 || ioctl(tap, TUNSETIFF, &request) < 0 || ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) < 0) {
    throw std::system_error(errno, std::generic_category(), name);
  }
  return tap;
}

std::uint16_t ones_complement_sum(std::span<const std::uint16_t> words) {
  return static_cast<std::uint16_t>((std::accumulate(words.begin(), words.end(), 0U) - 1) % 0xffff + 1);
}

/// The frame with only that stretch of its payload.
Frame cut(std::span<const char> frame, Headers headers, std::size_t payload_start, std::size_t begin, std::size_t end) {
  const std::uint16_t old_length = headers.ip.tot_len;
  headers.ip.tot_len = htons(static_cast<std::uint16_t>(payload_start - offsetof(Headers, ip) + end - begin));
  // IP's checksum is the complement of a sum with the length in it. TCP's is such a sum, which the receiver completes.
  const auto with_new_length = [&](int sum) {
    return ones_complement_sum(std::array{static_cast<std::uint16_t>(sum), static_cast<std::uint16_t>(~old_length),
                                          std::uint16_t{headers.ip.tot_len}});
  };
  headers.ip.check = ~with_new_length(~headers.ip.check);
  headers.tcp.check = with_new_length(headers.tcp.check);
  headers.tcp.seq = htonl(ntohl(headers.tcp.seq) + static_cast<std::uint32_t>(begin));
  if (payload_start + end < frame.size()) headers.tcp.fin = 0;
  if (end - begin <= headers.packet_bytes) headers.kind = 0;

  Frame part(payload_start + end - begin);
  std::memcpy(part.data(), frame.data(), payload_start);
  std::memcpy(part.data(), &headers, sizeof(headers));
  std::memcpy(&part[payload_start], &frame[payload_start + begin], end - begin);
  return part;
}

/// What is left when each packet is lost if `is_lost()`.
template <class IsLost>
std::vector<Frame> survivors(std::span<const char> frame, IsLost is_lost) {
  Headers headers{};
  std::memcpy(&headers, frame.data(), std::min(frame.size(), sizeof(headers)));
  std::vector<Frame> parts;
  if (headers.kind != Headers::many_packets) {
    if (!is_lost()) parts.emplace_back(frame.begin(), frame.end());
    return parts;
  }
  const std::size_t payload_start = offsetof(Headers, tcp) + std::size_t{4} * headers.tcp.doff;
  const std::size_t payload_bytes = frame.size() - payload_start;
  std::size_t begin = 0;
  for (std::size_t next = 0; next < payload_bytes; next += headers.packet_bytes) {
    if (!is_lost()) continue;
    if (begin < next) parts.push_back(cut(frame, headers, payload_start, begin, next));
    begin = next + headers.packet_bytes;
  }
  if (begin < payload_bytes) parts.push_back(cut(frame, headers, payload_start, begin, payload_bytes));
  return parts;
}

void relay(std::chrono::nanoseconds delay, double loss, std::vector<pollfd> taps) {
  struct Late {
    Clock::time_point due;
    int tap;
    Frame frame;
  };
  std::deque<Late> queue;  // All have one delay, so the first is due first.
  std::mt19937_64 generator(1);
  std::bernoulli_distribution is_lost(loss);
  Frame buffer(std::size_t{1} << 17);
  while (true) {
    const auto wait = queue.empty() ? std::chrono::seconds(1) : std::max(queue.front().due - Clock::now(), {});
    const timespec timeout{wait.count() / 1'000'000'000, wait.count() % 1'000'000'000};
    ppoll(taps.data(), taps.size(), &timeout, nullptr);
    for (std::size_t index = 0; index < taps.size(); ++index) {
      if ((taps[index].revents & (POLLERR | POLLNVAL)) != 0) return;
      if (taps[index].revents == 0) continue;
      for (ssize_t size = 0; (size = read(taps[index].fd, buffer.data(), buffer.size())) > 0;) {
        const auto loses = [&] { return index % 2 == 0 && is_lost(generator); };
        for (Frame& frame : survivors(std::span(buffer).first(size), loses)) {
          queue.push_back({Clock::now() + delay, taps[index ^ 1].fd, std::move(frame)});
        }
      }
    }
    for (const auto now = Clock::now(); !queue.empty() && queue.front().due <= now; queue.pop_front()) {
      const Late& late = queue.front();
      if (write(late.tap, late.frame.data(), late.frame.size()) < 0) std::perror("bench_relay");
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 4 || words.size() % 2 != 0) {
    fmt::print(stderr, "usage: bench_relay DELAY_MS LOSS_PERCENT TAP_A TAP_B [TAP_A TAP_B]...\n");
    return 2;
  }
  std::vector<pollfd> taps;
  for (const std::string& name : std::span(words).subspan(2)) taps.push_back({open_tap(name), POLLIN, 0});
  relay(std::chrono::nanoseconds(std::llround(1e6 * std::stod(words[0]))), std::stod(words[1]) / 100, taps);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_relay: {}\n", error.what());
  return 1;
}

#include "core/transport/wire.h"

namespace poseidon {
namespace {

class SoloWire final : public Wire {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  void send(int /*peer*/, int /*tag*/, ConstBytes /*bytes*/, bool /*confirm*/, Done /*done*/) override { refuse(); }
  std::optional<Packet> probe() override { return std::nullopt; }
  void accept(Bytes /*into*/, Done /*done*/) override { refuse(); }
  void complete() override {}
  [[nodiscard]] bool drained() const override { return true; }
  void close() override {}

 private:
  [[noreturn]] static void refuse() { throw Error("a job of one rank has no peer to talk to"); }
};

}  // namespace

std::unique_ptr<Wire> make_solo_wire() { return std::make_unique<SoloWire>(); }

}  // namespace poseidon

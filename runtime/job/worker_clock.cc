#include "runtime/job/worker_clock.h"

#include <fmt/core.h>

#include "core/device/device.h"
#include "core/keeper/status_page.h"
#include "runtime/job/job.h"

namespace poseidon {

WorkerClock::WorkerClock(Job& job)
    : job_(job), client_(find_scheme("ps")->make_store_client(job.context_on(host_device()))) {
  job.engine().transport().listen(store_channel, [this](int /*peer*/, ConstBytes payload) {
    const int straggler = ByteReader(payload).read<StoreStatus>().straggler;
    if (straggler < 0) return job_.engine().excuse_waits();
    straggler_ = job_.workers().peer(straggler);
    job_.engine().blame(*straggler_);
  });
}

void WorkerClock::announce(StoreAction action, Channel store) {
  job_.engine().after_started([&] { client_->announce(action, clock_, store); });
}

void WorkerClock::tick() {
  own_status_page().reach_step(++clock_);
  announce(StoreAction::tick);
}

void WorkerClock::rest() {
  announce(StoreAction::rest);
  if (open_stores_ == 0) leave();
}

void WorkerClock::close_store() {
  if (--open_stores_ == 0) leave();
}

std::optional<std::int64_t> WorkerClock::claim(std::uint64_t counter, std::optional<std::int64_t> limit) {
  StatusPage& page = own_status_page();
  Ticket ticket;
  job_.engine().run(client_->claim({counter, limit, page.stop_is_requested && page.heeds_stop}, ticket),
                    awaited(ticket_channel, "the global step"));
  if (ticket.stops) job_.agree_to_stop();
  if (ticket.stops && !ticket.number) page.has_seen_stop = true;
  return ticket.number;
}

Awaited WorkerClock::awaited(Channel channel, std::string what) const {
  return {channel, [this, what = std::move(what)] { return fmt::format("{} after its step {}", what, now()); },
          [this] { return straggler_; }};
}

}  // namespace poseidon

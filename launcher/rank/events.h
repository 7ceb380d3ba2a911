// What a rank's keeper tells psd_run, over two TlsConnections of its own. mpirun's channel will not do: it drops
// output when it ends a job, and takes a quarter of an hour to notice a lost host.
//
// The *lifeline* carries only the kernel's keep-alive probes, so either end learns that the other's host is gone, and a
// psd_run that is suspended or waits for a pager is not taken for lost. The other connection carries the events.
// Each has the session's `state`, `heeds` if the program looks for requests to stop, and one of these as `event`:
//   started   With `hostname`, and the folder of `logs` there
//   status    With a `report` for the master. It comes each second, and when the state changes
//   print     `out` or `err` is for the terminal
//   input     The chief has read all of its standard input so far
//   cause     `text` is the error that the runtime printed, and `culprit` the rank at fault, if that is another
//   ready     A command that is held waits for its `go`
//   obstacle  The chief's ResizeObstacle has changed
//   saved     `saved` is the job's checkpoint. It is `stopping` if a request to stop came before it
//   signal    One of the rank's processes has got that stop `signal`
//   asked     The answer to a request to stop
//   ended     The command has ended by itself, with `status` or by `signal`, after `step` steps. It has `obeyed` if it
//             had seen a request to stop, and was `signalled` if it had got a stop signal
//   stopped   The keeper has ended it
//   tail      `tail` is the log's last lines
// psd_run adds each event's `rank`, and two events of its own:
//   closed    The keeper has closed its connection
//   lost      The lifeline has broken
// The other way comes first the keeper's RankSpec, and then each message has an `order`:
//   go        Release a command that is held. The job has `saved` that by now
//   heir      That `worker` is the first that stays in the job
//   stop      Ask the program to stop, perhaps for a resize that `can_wait`
//   signal    Give a worker's command that `signal`
//   input     The next `piece` of the chief's standard input, which is empty at the end
//   fail      The job has failed, for that `cause`
// psd_run *dismisses* a keeper by closing the lifeline. The keeper then ends its rank at once.
//
// The job's key does not prove that a caller is a keeper, since srun carries it in clear. So a keeper makes a secret
// and shows it on both connections, whose traffic the key alone does not decrypt. It prints the secret's *voucher*, a
// hash, on the output that mpirun gathers. psd_run neither answers nor heeds a caller until it has read that voucher.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/keeper/status_page.h"
#include "launcher/net/network.h"
#include "launcher/net/tls_connection.h"
#include "launcher/rank/rank_spec.h"

namespace poseidon::launcher {

/// Why the program could not go on with other workers. The cause is empty if it could.
struct ResizeObstacle {
  std::string cause;
  bool is_certain = false;  ///< Otherwise the program may still be starting.

  bool operator==(const ResizeObstacle&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ResizeObstacle, cause, is_certain)

class EventSender {
 public:
  /// `stop` is readable once the keeper shall end. From then on, it does not wait for psd_run for long.
  EventSender(const Endpoint& launcher, const std::string& token, int rank, double timeout_s, const StatusPage& page,
              int stop);

  /// What the rank runs, and with which variables. mpirun would carry that in clear.
  [[nodiscard]] const RankSpec& spec() const { return spec_; }

  void send(const char* event, Json details = {});
  /// Whether a short event would leave at once.
  [[nodiscard]] bool has_room() const;
  /// Returns once psd_run has read all. The kernel would drop what waits in a closed socket for a few minutes.
  void finish(double patience_s);
  /// Never waits.
  std::vector<Json> take_orders() { return events_.take(); }
  /// Readable when there may be some.
  [[nodiscard]] int orders() const { return events_.descriptor(); }

  /// Readable when one of the next two is about to become true.
  [[nodiscard]] int lifeline() const { return lifeline_.descriptor(); }
  /// By psd_run's word or its death, or by `stop`.
  bool is_dismissed();
  /// Whether psd_run has been out of reach for longer than the timeout.
  bool is_cut_off();

 private:
  Json identity_;  ///< The rank and the secret.
  TlsConnection lifeline_;
  TlsConnection events_;
  RankSpec spec_;
  bool has_given_up_ = false;
  const StatusPage& page_;
  int stop_;
};

/// psd_run's end. It takes any number of connections on a free port, and never waits for one.
class EventReceiver {
 public:
  /// The job must outlive it.
  EventReceiver(const JobSpec& job, std::string token);

  [[nodiscard]] int port() const { return listener_.port(); }
  /// Readable when `take` has work to do.
  [[nodiscard]] int descriptor() const { return poller_.get(); }
  std::vector<Json> take();
  /// Takes one that mpirun has printed.
  void vouch(const std::string& voucher);
  /// These two hold for the keepers that have yet to start too.
  void order(const Json& message);
  void dismiss();
  void order_one(int rank, const Json& message);

 private:
  struct Caller {
    TlsConnection connection;
    Json identity = {};
    std::string voucher = {};  ///< Empty until it has introduced itself.
    bool is_lifeline = false;
  };

  void watch(int operation, int socket, bool has_unsent) const;
  void accept_caller();
  void hear(Caller& caller, std::vector<Json>& events);
  void greet(Caller& caller, const Json& hello);
  void welcome(Caller& caller);
  void send(Caller& caller, const Json& message);

  const JobSpec& job_;
  std::string token_;
  Listener listener_;
  Descriptor poller_;
  std::map<int, Caller> callers_;  ///< By their sockets.
  std::set<std::string> vouchers_;
  std::vector<Json> orders_;
  bool has_dismissed_ = false;
};

}  // namespace poseidon::launcher

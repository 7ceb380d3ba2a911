// What a rank's keeper tells psd_run, over two TlsLines of its own. mpirun's channel will not do: it drops
// output when it ends a job, and takes a quarter of an hour to notice a lost host.
//
// The *lifeline* carries only the kernel's keep-alive probes, so either end learns that the other's host is gone, and a
// psd_run that is suspended or waits for a pager is not taken for lost. The other connection carries lines of Fields.
// Each has the session's `state`, `heeds` if the program looks for requests to stop, and one of these as `event`:
//   started   With `hostname`, and the folder of `logs` there
//   opened    The command has begun to open a session
//   print     `out` or `err` is for the terminal
//   cause     `text` is the error that the runtime printed
//   saved     The job's checkpoint has the `step`. `stopping` is 1 if a request to stop came before it
//   signal    One of the rank's processes has got that stop `signal`
//   asked     The answer to a request to stop
//   ended     The command has ended by itself, with `status` or by `signal`, after `step` steps. `obeyed` is 1 if it
//             had seen a request to stop, and `signalled` if it had got a stop signal
//   stopped   The keeper has ended it
//   tail      `tail` is the log's last lines
// psd_run adds each event's `rank`, and two events of its own:
//   closed    The keeper has closed its connection
//   lost      The lifeline has broken
// The other way comes first the keeper's *briefing*, and then each line has an `order`:
//   stop      Ask the program to stop
//   signal    Give a worker's command that `signal`
//   fail      The job has failed, for that `cause`
// psd_run *dismisses* a keeper by closing the lifeline. The keeper then ends its rank at once.
//
// The job's key does not prove that a caller is a keeper, since srun carries it in clear. So a keeper makes a secret
// and shows it on both lines, whose traffic the key alone does not decrypt. It prints the secret's *voucher*, a hash,
// on the output that mpirun gathers. psd_run neither briefs nor heeds a caller until it has read its voucher there.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/keeper/status_page.h"
#include "launcher/job/cluster.h"
#include "launcher/net/line_server.h"
#include "launcher/os/descriptor.h"
#include "launcher/os/json_line.h"

namespace poseidon::launcher {

class EventSender {
 public:
  /// `stop` is readable once the keeper shall end. From then on, it does not wait for psd_run for long.
  EventSender(const Endpoint& launcher, const std::string& token, int rank, double timeout_s, const StatusPage& page,
              int stop);

  /// What the rank runs, and with which variables. mpirun would carry that in clear.
  [[nodiscard]] const Fields& briefing() const { return briefing_; }

  void send(const char* event, Fields details = {});
  /// Returns once psd_run has read all. The kernel would drop what waits in a closed socket for a few minutes.
  void finish(double patience_s);
  /// Never waits.
  std::vector<Fields> take_orders();
  /// Readable when there may be some.
  [[nodiscard]] int orders() const { return line_.descriptor(); }

  /// Readable when one of the next two is about to become true.
  [[nodiscard]] int lifeline() const { return lifeline_.descriptor(); }
  /// By psd_run's word or its death, or by `stop`.
  bool is_dismissed();
  /// Whether psd_run has been out of reach for longer than the timeout.
  bool is_cut_off();

 private:
  std::string secret_;
  TlsLine lifeline_;
  TlsLine line_;
  Fields briefing_;
  std::vector<Fields> early_orders_;
  bool has_given_up_ = false;
  const StatusPage& page_;
  int stop_;
};

class EventReceiver {
 public:
  using Brief = std::function<Fields(std::size_t rank)>;

  EventReceiver(const std::string& ip, std::string token, double timeout_s, Brief brief);

  [[nodiscard]] int port() const { return server_.port(); }
  /// Readable when `take` has work to do.
  [[nodiscard]] int descriptor() const { return server_.descriptor(); }
  /// Never waits.
  std::vector<Fields> take();
  /// Takes one that mpirun has printed.
  void vouch(const std::string& voucher);
  /// These two hold for the keepers that have yet to start too.
  void order(const Fields& fields);
  void dismiss();

 private:
  struct Caller {
    std::string rank;
    std::string voucher;
    bool is_lifeline = false;
  };

  void greet(int number, TlsLine& line, const Fields& hello);
  void brief(int number, const Caller& caller);

  LineServer server_;
  double timeout_s_;
  Brief brief_;
  std::map<int, Caller> callers_;  ///< By their lines' numbers.
  std::set<std::string> vouchers_;
  std::vector<Fields> orders_;
  bool has_dismissed_ = false;
};

}  // namespace poseidon::launcher

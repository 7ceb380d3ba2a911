// The launcher's pure parts. tests/jobs/launcher runs the whole.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "launcher/job/mpirun_command.h"
#include "launcher/master/node_table.h"
#include "launcher/preflight/host_report.h"
#include "launcher/rank/rank_spec.h"
#include "launcher/supervise/outcome.h"

namespace poseidon::launcher {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

JobSpec job_of(const Settings& settings) {
  JobSpec job;
  job.config = load_config(settings, {});
  job.cluster = cluster_from(job.config, std::nullopt);
  job.workload.command = {"train"};
  return job;
}

TEST(Translation, ListsAHostForEachRankInTheOrderOfTheRoles) {
  JobSpec job = job_of({{"worker_nodes", "a,localhost"}, {"server_nodes", "[fd00::1]"}, {"roles", "worker,ps,worker"}});
  job.hostname = "me";
  const MpirunCommand command = mpirun_command(job);
  EXPECT_EQ(command.hostfile, "a\nfd00::1\nme\n");
  EXPECT_EQ(setting_variables(job).at("POSEIDON_ROLES"), "worker,ps,worker");
  EXPECT_EQ(rank_spec(job, 1).node.role, Role::server);
  EXPECT_EQ(rank_spec(job, 2).node.index, 1);
}

TEST(Translation, LeavesToTheUserWhatTheUserHasSet) {
  JobSpec job = job_of({{"worker_nodes", "a,b"}});
  job.subnets = {"10.0.0.0/24"};
  const std::string defaults = join(mpirun_command(job).argv, " ");
  EXPECT_THAT(defaults, HasSubstr("--bind-to none"));
  EXPECT_THAT(defaults, HasSubstr("--mca btl_tcp_if_include 10.0.0.0/24"));
  job.options = read_mpirun_options({"--bind-to", "socket"}, {{"OMPI_MCA_btl_tcp_if_exclude", "eth1"}});
  const std::string own = join(mpirun_command(job).argv, " ");
  EXPECT_THAT(own, HasSubstr("--bind-to socket"));
  EXPECT_THAT(own, Not(HasSubstr("--bind-to none")));
  EXPECT_THAT(own, Not(HasSubstr("btl_tcp_if_include")));
}

TEST(Translation, KeepsEveryWordWithinLinuxsLimitAtTheLargestJob) {
  Words hosts;
  for (std::size_t host = 0; host < max_ranks; ++host) hosts.push_back("a-long-name-" + std::to_string(host));
  const JobSpec job = job_of({{"worker_nodes", join(hosts, ",")}});
  const MpirunCommand command = mpirun_command(job);
  for (const std::string& word : command.argv) EXPECT_LT(word.size(), 128U << 10);
  for (const auto& [name, value] : setting_variables(job))
    EXPECT_LT(name.size() + value.size() + 1, 128U << 10) << name;
}

TEST(JsonLine, CarriesAnyBytesInKeysAndValues) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::string bytes(random() % 300, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    const Json sent{{"words", Words{bytes, "", "é"}}, {"variables", Environment{{bytes, bytes}}}, {"step", -trial}};
    const std::string line = to_line(sent);
    EXPECT_EQ(line.find('\n'), line.size() - 1);
    EXPECT_TRUE(from_line("a login script's words " + line) == sent) << line;
    EXPECT_TRUE(from_line(line.substr(0, random() % (line.size() - 2))).empty());
  }
}

TEST(JsonLine, TakesOnlyMarkedObjectsAndMakesUpNoNumber) {
  EXPECT_TRUE(from_line(R"({"event": "ended"})").empty());
  EXPECT_TRUE(from_line("@poseidon [1]").empty());
  EXPECT_TRUE(
      from_line(R"(@poseidon {"a":)" + std::string(100000, '[') + std::string(100000, ']') + '}').contains("a"));
  EXPECT_THROW(from_line(R"(@poseidon {"host": "a", "port": "x"})").get<Endpoint>(), Json::type_error);
}

TEST(RankEnvironment, SharesAHostsCoresAmongItsWorkers) {
  const JobSpec job = job_of({{"worker_nodes", "a,a,a,b"}, {"server_nodes", "b"}});
  Words threads;
  for (std::size_t rank = 0; rank < 5; ++rank) {
    threads.push_back(rank_environment(rank_spec(job, rank), {}, 64, "").at("OMP_NUM_THREADS"));
  }
  EXPECT_THAT(threads, ElementsAre("21", "21", "21", "64", "1"));
}

TEST(RankEnvironment, HasOnlyTheSubnetsOfItsHostUnlessTheUserHasChosenThem) {
  const auto narrowed = [](const char* list) {
    Environment environment{{"OMPI_MCA_btl_tcp_if_include", list}};
    keep_own_subnets(environment, {"10.0.0.0/24", "10.0.1.0/24"}, {{"eth0", "10.0.1.7", 32}});
    return environment.begin()->second;
  };
  EXPECT_EQ(narrowed("10.0.0.0/24,10.0.1.0/24"), "10.0.1.0/24");
  EXPECT_EQ(narrowed("ib0,eth0"), "ib0,eth0");
}

TEST(HostReport, AvoidsAnAddressThatAnotherHostHasToo) {
  std::vector<HostReport> hosts(2);
  for (int host = 0; host < 2; ++host) {
    hosts[host].hostname = std::to_string(host);
    hosts[host].addresses = {{"lo", "127.0.0.1", 8}, {"docker0", "172.17.0.1", 16}, {"eth0", "10.0.0.1", 24}};
    hosts[host].addresses.back().ip += hosts[host].hostname;
  }
  EXPECT_EQ(choose_address(hosts[1], hosts, {}).text(), "eth0/10.0.0.11/24");
  EXPECT_EQ(choose_address(hosts[1], hosts, {"ib0", "172.16.0.0/12"}).interface, "docker0");
}

TEST(HostReport, ReadsOpenMpisVersionHoweverItIsSaid) {
  for (const char* text : {"mpirun (Open MPI) 4.1.4\n", "mpirun (OpenRTE) 4.1.4", "0.1.0 with Open MPI v4.1.4"}) {
    EXPECT_EQ(open_mpi_version(text), "4.1.4") << text;
  }
  EXPECT_EQ(open_mpi_version("HYDRA build details: Version: 4.0.2"), "");
}

/// Workers 0 and 1, and a server, which have all opened their sessions.
class Ending : public testing::Test {
 public:
  Ending() {
    for (int rank = 0; rank < 3; ++rank) note("started", rank, SessionState::open, {{"hostname", "h"}});
  }

  void note(const char* event, int rank, SessionState state, Json details = {}) {
    details.update({{"event", event}, {"rank", rank}, {"state", state}});
    outcome.note(details);
  }
  [[nodiscard]] std::string cause() const { return outcome.failure().value_or(Failure{}).cause; }

  Outcome outcome{[] {
    JobSpec job = job_of({{"worker_nodes", "h,h"}, {"server_nodes", "h"}});
    job.workload.logs = "/logs";
    return job;
  }()};
};

TEST_F(Ending, ACrashComesBeforeWhatFollowedFromItInAnyOrderOfNews) {
  note("cause", 0, SessionState::failed, {{"text", "worker 0 on h: MPI has failed"}});
  note("ended", 2, SessionState::open, {{"status", 255}});
  note("lost", 2, SessionState::none);
  note("ended", 1, SessionState::open, {{"signal", 11}, {"step", 3}});
  EXPECT_EQ(cause(), "worker 1 on h was killed by SIGSEGV after step 3");
}

TEST_F(Ending, AProgramsOwnStatus255ComesBeforeTheStopsThatFollowIt) {
  note("ended", 1, SessionState::open, {{"status", 255}});
  note("stopped", 0, SessionState::open);
  EXPECT_EQ(cause(), "worker 1 on h exited with status 255");
}

TEST_F(Ending, Status255OutsideASessionIsNotOpenMpis) {
  note("cause", 1, SessionState::none, {{"text", "handled"}});
  note("ended", 1, SessionState::none, {{"status", 255}, {"tail", "poseidon: error: handled\nlater"}});
  note("ended", 0, SessionState::none, {{"status", 1}});
  EXPECT_EQ(cause(), "worker 1 on h exited with status 255");
}

TEST_F(Ending, TheLogIsThatOfTheRankAtFaultAndNotOfTheOneThatTells) {
  note("cause", 0, SessionState::failed, {{"text", "no word from worker 1"}, {"culprit", 1}});
  note("stopped", 1, SessionState::open, {{"tail", "one\ntwo"}});
  EXPECT_EQ(outcome.failure().value_or(Failure{}).last_lines,
            "the last lines of /logs/worker1.log on h:\n  | one\n  | two");
}

TEST_F(Ending, AWorkerMayGoOnForAnyTimeAfterTheSessionIsClosed) {
  note("ended", 1, SessionState::closed);
  note("ended", 2, SessionState::closed);
  EXPECT_FALSE(outcome.failure() || outcome.workers_have_ended());
  note("ended", 0, SessionState::closed, {{"status", 3}});
  EXPECT_EQ(cause(), "worker 0 on h exited with status 3");
}

TEST(NodeTable, TakesRatesOverTheLastTenSeconds) {
  NodeTable table(2, 1);
  for (std::int64_t second = 0; second <= 30; ++second) {
    // For 20 s, worker 0 is the slow one.
    const std::int64_t late = std::max<std::int64_t>(second - 20, 0);
    const auto now_s = static_cast<double>(second);
    table.note({Role::worker, 0, "a", "ip", "training", second + late * 3, late * 500, second * 1000}, now_s);
    table.note({Role::worker, 1, "b", "ip", "training", second + late * 3, (second - late) * 900, second * 1000},
               now_s);
  }
  EXPECT_EQ(status_table(table.status(30)),
            "role    index  host  address  state     step  steps/s  waited  waiting\n"
            "worker  0      a     ip       training  60    4.0      5.0 s   50%\n"
            "worker  1      b     ip       training  60    4.0      18.0 s  0%       straggler\n"
            "server  0                     pending\n");
  EXPECT_EQ(table.status(36)[0].report.state, "silent");
  EXPECT_THROW(table.note({Role::worker, 2}, 30), Error);
}

TEST(NodeTable, AHostNameStaysTextInMetricsAndInJson) {
  NodeTable table(1, 0);
  table.note({Role::worker, 0, "a\"} 1\n\\\xff", "ip", "training"}, 0);
  EXPECT_THAT(status_metrics(table.status(0)),
              HasSubstr(R"(steps_total{role="worker",index="0",host="a\"} 1?\\?"} 0)"));
  EXPECT_THAT(status_json(table.status(0)), HasSubstr(R"("host":"a\"} 1?\\?")"));
}

}  // namespace
}  // namespace poseidon::launcher

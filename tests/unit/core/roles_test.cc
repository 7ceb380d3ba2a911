#include "core/settings/roles.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace poseidon {
namespace {

using testing::AllOf;
using testing::HasSubstr;

/// `hosts` has one letter a rank, and the result W or S for each. An error comes back as its text. `programs` has u for
/// a user's, and s for ps_server. The other ranks run psd_worker.
std::string roles_of(const Settings& settings, std::string_view hosts, std::string_view programs = "") {
  std::vector<RoleHint> hints;
  for (const char program : programs) hints.push_back(program == 'u' ? RoleHint::to_work : RoleHint::to_serve);
  hints.resize(hosts.size(), RoleHint::half_serve);
  std::vector<std::string> names;
  for (const char host : hosts) names.emplace_back(1, host);
  const Config config = load_config(settings, {});
  try {
    std::string letters;
    for (const Role role : assign_roles(config, names, hints)) letters += role == Role::server ? 'S' : 'W';
    return letters;
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(Roles, AUsersProgramGetsServersOnlyIfTheSettingsNeedOrNameThem) {
  EXPECT_EQ(roles_of({}, "aaaabbbb", "uuuuuuuu"), "WWWWWWWW");
  EXPECT_EQ(roles_of({{"scheme", "sfb"}}, "aaaa", "uuuu"), "WWWW");
  EXPECT_EQ(roles_of({{"servers", "1"}}, "aaaa", "uuuu"), "WWWS");
  for (const Settings& settings :
       {Settings{{"scheme", "ps"}}, Settings{{"staleness", "2"}}, Settings{{"staleness", "unbounded"}}}) {
    EXPECT_EQ(roles_of(settings, "aaaa", "uuuu"), "WWSS");
  }
}

TEST(Roles, TheRanksThatRunPsServerServeWhereverTheyAre) {
  EXPECT_EQ(roles_of({}, "aabb", "uuss"), "WWSS");
  EXPECT_EQ(roles_of({}, "aaaa", "suuu"), "SWWW");
  EXPECT_EQ(roles_of({}, "aaaa", "s"), "SWWW");
  EXPECT_EQ(roles_of({{"servers", "2"}}, "aabb", "uuss"), "WWSS");
  EXPECT_EQ(roles_of({}, "aa", "ss"), "WS");
}

TEST(Roles, HalfOfPsdWorkersRanksServeByDefault) {
  EXPECT_EQ(roles_of({}, "a"), "W");
  EXPECT_EQ(roles_of({}, "aaa"), "WWS");
  EXPECT_EQ(roles_of({}, "aaaa"), "WWSS");
  EXPECT_EQ(roles_of({{"scheme", "allreduce"}}, "aaaa"), "WWWW");
  EXPECT_EQ(roles_of({{"scheme", "allreduce"}, {"servers", "1"}}, "aaaa"), "WWWS");
  EXPECT_EQ(roles_of({{"servers", "0"}}, "aa"), "WW");
}

TEST(Roles, ServersAreSpreadInProportion) {
  EXPECT_EQ(roles_of({}, "aabb"), "WSWS");
  EXPECT_EQ(roles_of({}, "abab"), "WWSS");
  EXPECT_EQ(roles_of({}, "aaaaaabb"), "WWWSSSWS");
  EXPECT_EQ(roles_of({}, "dcba"), "WWSS");
  EXPECT_EQ(roles_of({{"servers", "1"}}, "bbaa"), "WWWS");
  EXPECT_EQ(roles_of({{"servers", "3"}}, "abbbb"), "WWSSS");
}

TEST(Roles, AnyLayoutGetsItsServerCountAndAWorkingRankZero) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::string hosts(1 + random() % 24, 'a');
    for (char& host : hosts) host = static_cast<char>('a' + random() % 5);
    const auto servers = static_cast<std::ptrdiff_t>(random() % hosts.size());
    const std::string roles = roles_of({{"servers", std::to_string(servers)}}, hosts);
    EXPECT_EQ(std::count(roles.begin(), roles.end(), 'S'), servers) << hosts;
    EXPECT_EQ(roles.front(), 'W') << hosts;
  }
}

TEST(Roles, ServersGoToTheHostsNamed) {
  EXPECT_EQ(roles_of({{"worker_nodes", "b,b"}, {"server_nodes", "a,a"}}, "aabb"), "SSWW");
  EXPECT_EQ(roles_of({{"worker_nodes", "a,b,b"}, {"server_nodes", "a"}}, "aabb"), "WSWW");
  EXPECT_EQ(roles_of({{"worker_nodes", "a,b"}, {"server_nodes", "10.0.0.1,b"}}, "aabb"), "WSWS");
  EXPECT_EQ(roles_of({{"worker_nodes", "a,a"}, {"server_nodes", "b,b"}}, "aaab"), "WWSS");
  EXPECT_EQ(roles_of({{"worker_nodes", "localhost,localhost"}, {"server_nodes", "localhost"}}, "aaa"), "WWS");
  EXPECT_EQ(roles_of({{"worker_nodes", "a,b"}}, "ab"), "WW");
}

TEST(Roles, TheRolesSettingWins) {
  EXPECT_EQ(roles_of({{"roles", "ps,worker,worker"}}, "aaa"), "SWW");
  EXPECT_EQ(roles_of({{"roles", "ps,worker"}, {"worker_nodes", "a"}, {"server_nodes", "b"}, {"servers", "1"}}, "ab"),
            "SW");
}

TEST(Roles, CountsThatDoNotFitShowBothSides) {
  EXPECT_THAT(roles_of({{"roles", "ps,worker"}}, "aaa"), HasSubstr("must be 2, but it is 3"));
  EXPECT_THAT(roles_of({{"worker_nodes", "a,a"}, {"server_nodes", "a,a"}}, "a"),
              AllOf(HasSubstr("2 worker_nodes, 2 server_nodes"), HasSubstr("but it is 1; use mpirun -np 4")));
  EXPECT_THAT(roles_of({{"roles", "ps,worker"}, {"servers", "0"}}, "aa"),
              HasSubstr("roles (1 worker, 1 ps) and servers = 0 disagree"));
  EXPECT_THAT(roles_of({{"roles", "ps,worker"}, {"worker_nodes", "a,a"}, {"server_nodes", "a"}}, "aa"),
              HasSubstr("and the host lists (2 worker_nodes, 1 server_nodes) disagree"));
  EXPECT_THAT(roles_of({{"worker_nodes", "a,a"}, {"servers", "1"}}, "aa"), HasSubstr("and servers = 1 disagree"));
}

TEST(Roles, AJobNeedsAWorkerAndPsNeedsAServer) {
  for (const Settings& settings :
       {Settings{{"servers", "2"}}, Settings{{"roles", "ps,ps"}}, Settings{{"server_nodes", "a,a"}}}) {
    EXPECT_THAT(roles_of(settings, "aa"), HasSubstr("no rank of 2 is a worker"));
  }
  EXPECT_THAT(roles_of({{"scheme", "ps"}}, "a"), HasSubstr("scheme ps needs a server"));
  EXPECT_THAT(roles_of({{"scheme", "ps"}, {"servers", "0"}}, "aa"), HasSubstr("use scheme auto"));
}

}  // namespace
}  // namespace poseidon

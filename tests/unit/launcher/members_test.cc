#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "launcher/members/roster.h"
#include "launcher/tasks/succession.h"

namespace poseidon::launcher {
namespace {

/// A letter for each of the hosts "0", "1" and so on: present, absent, awaited or leaving.
std::vector<Candidate> hosts_that_are(std::string_view letters) {
  const std::map<char, Presence> presences{
      {'+', Presence::present}, {'-', Presence::absent}, {'?', Presence::awaited}, {'l', Presence::leaving}};
  std::vector<Candidate> candidates;
  for (const char letter : letters) {
    const std::string host = std::to_string(candidates.size());
    candidates.push_back({host, host, 1, presences.at(letter)});
  }
  return candidates;
}

TEST(Roster, ThoseWhoComeTogetherShareAResizeButAStreamOfThemDoesNotPutItOff) {
  Roster roster(1);
  roster.see(hosts_that_are("+?-"), 0);
  roster.see(hosts_that_are("+?-"), 9);
  EXPECT_FALSE(roster.has_settled());
  roster.take_in({"0"});
  roster.see(hosts_that_are("++-"), 20);
  roster.see(hosts_that_are("+++"), 21);
  roster.see(hosts_that_are("+++"), 22.5);
  EXPECT_FALSE(roster.has_settled());
  roster.see(hosts_that_are("+++"), 23);
  EXPECT_TRUE(roster.has_settled());
  EXPECT_EQ(roster.wanted(), (Words{"0", "1", "2"}));

  Roster stream(1);
  for (int second = 0; second <= 10; ++second) {
    stream.see(hosts_that_are(std::string(second + 1, '+')), second);
    EXPECT_EQ(stream.has_settled(), second == 10);
  }
}

TEST(Roster, AHostThatFlapsWaitsForTwiceAsLongEachTimeUntilItHasStayed) {
  Roster roster(1);
  double now_s = 0;
  const auto wait_after_flap_s = [&](double stay_s) {
    roster.see(hosts_that_are("++"), now_s);
    roster.take_in({"0", "1"});
    roster.see(hosts_that_are("+-"), now_s += stay_s);
    roster.end_attempt();
    const double back_s = now_s += 100;
    for (; roster.see(hosts_that_are("++"), now_s), roster.wanted().size() == 1; ++now_s) {
    }
    return now_s - back_s - 1;
  };
  for (const double wait_s : {5, 10, 20, 40, 80, 160, 320, 600, 600}) EXPECT_EQ(wait_after_flap_s(30), wait_s);
  EXPECT_EQ(wait_after_flap_s(600), 5);
}

TEST(Roster, AJobThatLacksWorkersTakesOneThatHasFlappedButPacesOneThatIsFaulty) {
  Roster roster(2);
  roster.see(hosts_that_are("++"), 0);
  roster.take_in({"0", "1"});
  roster.see(hosts_that_are("+-"), 1);
  roster.end_attempt();
  roster.see(hosts_that_are("++"), 2);
  EXPECT_EQ(roster.wanted().size(), 2);
  roster.set_back("1", "it lacks the script");
  EXPECT_EQ(roster.wanted().size(), 1);
  EXPECT_EQ(roster.outsiders("").at(0).reason, "it lacks the script; its next try is in 10 s");
  roster.pardon("1");
  EXPECT_EQ(roster.wanted().size(), 2);
}

TEST(Roster, WantsEveryMemberThatStaysAndNobodyWhoIsUnwilling) {
  std::mt19937 random(1);
  Roster roster(2);
  std::string letters = "+++++";
  for (int second = 0; second < 20'000; ++second) {
    letters[random() % 5] = "+++-l"[random() % 5];
    roster.see(hosts_that_are(letters), second);
    const std::string host = std::to_string(random() % 5);
    if (random() % 20 == 0) roster.drop(host);
    if (random() % 20 == 0) roster.note_signal(host);
    const Words wanted = roster.wanted();
    int willing = 0;
    for (const Roster::Entry& entry : roster.entries()) {
      willing += int{entry.is_willing()};
      const bool is_wanted = is_among(wanted, entry.candidate.host);
      ASSERT_TRUE(entry.is_willing() ? is_wanted || !entry.is_member : !is_wanted);
    }
    ASSERT_EQ(roster.are_enough(wanted), willing >= 2);
    if (random() % 3 != 0) continue;
    roster.end_attempt();
    roster.take_leavers();
    roster.take_in(wanted);
  }
}

TEST(Succession, OfTwoSidesOfACutAtMostOneHasAQuorum) {
  for (int members = 1; members <= 6; ++members) {
    Succession known;
    known.term = 1;
    for (int task = 0; task < 7; ++task) known.seats.push_back({std::to_string(task), 0, {}, task < members});
    for (int cut = 0; cut < 1 << 7; ++cut) {
      std::array<Words, 2> sides;
      for (int task = 0; task < 7; ++task) sides.at(cut >> task & 1).push_back(std::to_string(task));
      EXPECT_FALSE(known.is_quorum(sides[0]) && known.is_quorum(sides[1]));
      EXPECT_TRUE(members % 2 == 0 || known.is_quorum(sides[0]) || known.is_quorum(sides[1]));
    }
  }
}

TEST(Succession, KeepsTheLatestTermAndWhatIsKnownOfItsChief) {
  Succession known;
  known.term = 2;
  known.chief_is_dead = true;
  Succession other;
  other.term = 2;
  other.history.saved.step = 9;
  known.learn(other);
  EXPECT_EQ(std::tuple(known.history.saved.step, known.chief_is_dead), std::tuple(9, true));
  other.history.saved.step = 4;
  for (const int term : {1, 2, 3}) {
    other.term = term;
    known.learn(other);
    EXPECT_EQ(std::tuple(known.history.saved.step, known.chief_is_dead), std::tuple(term == 3 ? 4 : 9, term != 3));
  }
}

}  // namespace
}  // namespace poseidon::launcher

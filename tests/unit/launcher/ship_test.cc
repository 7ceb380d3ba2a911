// What --ship plans and does, on real folders. tests/jobs/launcher/test_ship.py adds the logins and tar.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <poseidon/error.h>
#include <sys/stat.h>

#include <fstream>
#include <random>

#include "launcher/os/job_folder.h"
#include "launcher/os/process.h"
#include "launcher/ship/host_folder.h"
#include "launcher/ship/source_files.h"

namespace poseidon::launcher {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

const Pulse no_pulse = [] {};

void put_file(const fs::path& path, const std::string& text = "") {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << text;
}

/// All that is in a folder, but the record.
Tree tree_of(const fs::path& root) {
  Tree tree;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
    const std::string path = entry.path().lexically_relative(root);
    if (!path.starts_with(record_folder)) tree[path] = version_at(root, path, no_pulse);
  }
  return tree;
}

class Shipping : public testing::Test {
 public:
  Shipping() {
    fs::create_directory(launcher);
    fs::create_directory(host);
  }

  [[nodiscard]] Tree source() const {
    Tree tree;
    for (const auto& [path, version] : tree_of(launcher)) {
      if (version.is_folder() || ignored.contains(path)) continue;
      tree[path] = version;
      for (std::string up = path; !(up = parent_of(up)).empty();) tree[up] = {Version::Kind::folder};
    }
    return tree;
  }

  [[nodiscard]] ShipPlan plan() const {
    const Tree tree = source();
    Words paths;
    for (const auto& entry : tree) paths.push_back(entry.first);
    return plan_shipping(tree, survey_folder(host, paths, no_pulse),
                         [&](const std::string& path) { return kind_at(launcher, path); });
  }

  /// `meanwhile` happens while the files travel.
  void carry_out(const ShipPlan& plan, const Pulse& pulse = no_pulse, const Pulse& meanwhile = no_pulse) const {
    const auto unpack = [&](const fs::path& staging) {
      meanwhile();
      fs::copy(launcher, staging, fs::copy_options::recursive | fs::copy_options::copy_symlinks);
    };
    deliver(host, {plan.changes, 0777, 0, unpack}, pulse);
  }

  JobFolder top;
  const fs::path launcher = top.path() + "/launcher";
  const fs::path host = top.path() + "/host";
  std::set<std::string> ignored;
};

/// People edit both folders at random, and shipments are cut short at random.
class RandomShipping : public Shipping, public testing::WithParamInterface<unsigned> {
 public:
  struct Interruption {};

  std::string any_path() {
    const Words names{"a", "a b", "a.\n\xff"};  // Two of them sort between "a" and "a/a".
    std::string path = names[random() % 3];
    for (auto depth = random() % 3; depth > 0; --depth) path += '/' + names[random() % 3];
    return path;
  }

  /// The users of the two sides write different texts, so that a file's text tells whose it is.
  void edit(const fs::path& root, const std::string& text) {
    const std::string path = any_path();
    for (std::string up = path; !(up = parent_of(up)).empty();) {
      if (kind_at(root, up) == Version::Kind::file || kind_at(root, up) == Version::Kind::link) fs::remove(root / up);
    }
    fs::create_directories((root / path).parent_path());
    fs::remove_all(root / path);
    const auto choice = random() % 8;
    if (choice == 0) fs::create_symlink(text, root / path);
    if (choice == 1) fs::create_directory_symlink(root == host ? launcher : host, root / path);
    if (choice > 3) put_file(root / path, text);
    if (choice == 7) fs::permissions(root / path, fs::perms::owner_exec, fs::perm_options::add);
  }

  [[nodiscard]] bool was_shipped(const std::string& path, const Version& version) const {
    return std::ranges::any_of(shipped, [&](const Change& each) { return each.path == path && each.after == version; });
  }

  void ship_and_check(bool is_interrupted) {
    const Tree before = tree_of(host);
    const Tree launchers = tree_of(launcher);
    const ShipPlan first = plan();
    shipped.insert(shipped.end(), first.changes.begin(), first.changes.end());
    std::erase_if(shipped, [](const Change& change) { return !change.needs_copy(); });
    auto pulses = is_interrupted ? 1 + random() % (1 + 12 * first.changes.size()) : 0;
    try {
      carry_out(first, [&] {
        if (--pulses == 0) throw Interruption();
      });
    } catch (const Interruption&) {
      ++interruptions;
    }
    const Tree after = tree_of(host);
    ASSERT_EQ(tree_of(launcher), launchers) << "it has written through a link";
    for (const auto& [path, version] : before) {
      ASSERT_TRUE(was_shipped(path, version) || (after.contains(path) && after.at(path) == version)) << "lost " << path;
    }
    for (const auto& [path, version] : after) {
      ASSERT_TRUE(was_shipped(path, version) || (before.contains(path) && before.at(path) == version)) << path;
    }
    const ShipPlan second = plan();
    ASSERT_EQ(second.conflicts, first.conflicts);
    if (is_interrupted) return;
    ASSERT_FALSE(second.needs_delivery);
    if (first.conflicts.empty()) check_likeness(after, launchers);
  }

  void check_likeness(const Tree& hosts, const Tree& launchers) {
    ++clean_shipments;
    for (const auto& [path, version] : source()) {
      ASSERT_TRUE(hosts.contains(path) && hosts.at(path).has_content_of(version)) << "lacks " << path;
    }
    for (const auto& [path, version] : hosts) {
      ASSERT_TRUE(version.is_folder() || launchers.contains(path) || !was_shipped(path, version)) << "left " << path;
    }
  }

  std::mt19937 random{GetParam()};
  std::vector<Change> shipped;
  int interruptions = 0;
  int clean_shipments = 0;
};

TEST_P(RandomShipping, LosesNothingOfTheHostsAndLeavesNothingOfItsOwn) {
  int refusals = 0;
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    const bool is_alone = round < 20;
    for (auto edits = random() % 4; edits > 0; --edits) edit(launcher, "source " + std::to_string(random() % 3));
    if (!is_alone && random() % 2 == 0) edit(host, "result " + std::to_string(round));
    if (!is_alone && random() % 3 == 0) ignored = {any_path(), any_path()};
    const std::set<std::string> conflicts = plan().conflicts;
    ASSERT_TRUE(conflicts.empty() || !is_alone) << *conflicts.begin();
    refusals += conflicts.empty() ? 0 : 1;
    // A restart goes on past conflicts. Otherwise the user moves away what is named, which must be enough.
    if (random() % 3 != 0) {
      for (const std::string& path : conflicts) fs::remove_all(host / path);
      ASSERT_THAT(plan().conflicts, IsEmpty());
    }
    ASSERT_NO_FATAL_FAILURE(ship_and_check(random() % 3 == 0));
  }
  EXPECT_GT(std::min({refusals, interruptions, clean_shipments}), 0);
}
INSTANTIATE_TEST_SUITE_P(Seeds, RandomShipping, testing::Values(1, 2, 3, 4));

TEST_F(Shipping, AFileThatTheHostHadAlreadyStaysItsOwn) {
  for (const fs::path& root : {launcher, host}) put_file(root / "same", "one");
  put_file(launcher / "new");
  EXPECT_THAT(plan().conflicts, IsEmpty());
  carry_out(plan());
  put_file(launcher / "same", "two");
  EXPECT_THAT(plan().conflicts, ElementsAre("same"));
  fs::remove(launcher / "same");
  EXPECT_FALSE(plan().needs_delivery);
}

TEST_F(Shipping, AChangedFileIsAConflictEvenIfItsSourceIsGoneUnlessItIsIgnored) {
  put_file(launcher / "result", "one");
  carry_out(plan());
  put_file(host / "result", "the host's");
  EXPECT_THAT(plan().conflicts, ElementsAre("result"));
  ignored = {"result"};
  EXPECT_THAT(plan().conflicts, IsEmpty());
  fs::remove(launcher / "result");
  EXPECT_THAT(plan().conflicts, ElementsAre("result"));
}

TEST_F(Shipping, NothingChangesIfEitherSideWritesWhileTheFilesTravel) {
  for (const char* name : {"a", "z"}) put_file(launcher / name, "one");
  carry_out(plan());
  const Version first = tree_of(host).at("a");
  for (const char* name : {"a", "z"}) put_file(launcher / name, "two");
  for (const fs::path& root : {launcher, host}) {
    EXPECT_THROW(carry_out(plan(), no_pulse, [&] { put_file(root / "z", root); }), Error);
    EXPECT_EQ(tree_of(host).at("a"), first);
  }
  EXPECT_EQ(first_line_of(host / "z"), host.native());
}

TEST_F(Shipping, AFileThatIsReplacedWhileItIsReadHasNoVersion) {
  put_file(host / "result", "shipped");
  put_file(host / "draft", "the host's");
  int pulses = 0;
  const Pulse replace = [&] {
    if (++pulses == 2) fs::rename(host / "draft", host / "result");
  };
  EXPECT_EQ(version_at(host, "result", replace).kind, Version::Kind::other);
}

TEST_F(Shipping, OfTwoHostsThatShareAFolderTheSecondNeedsNoFile) {
  put_file(launcher / "nets/small.py");
  const ShipPlan of_both = plan();
  carry_out(of_both);
  carry_out(of_both, no_pulse, [] { FAIL(); });
  fs::remove_all(launcher / "nets");
  carry_out(plan());
  EXPECT_THAT(tree_of(host), IsEmpty());
}

class Listing : public Shipping {
 public:
  void git(const fs::path& folder, const Words& arguments) const {
    Words argv{"git", "-C", folder};
    append(argv, arguments);
    output_of(argv, environment);
  }
  [[nodiscard]] SourceFiles list(const fs::path& root) const {
    return list_source_files(root, {launcher / "key.pem"}, environment);
  }

  Environment environment{{"PATH", process_environment().at("PATH")}, {"HOME", host}};
};

TEST_F(Listing, LeavesOutWhatGitIgnoresAndWhatIsNoHostsBusiness) {
  for (const char* path : {" odd\n\xff", "train.py", "sub/a.py", "sub/b.tmp", "data/big", "key.pem", "poseidon_run.log",
                           "logs/poseidon_log_1/worker0.log", "env/pyvenv.cfg", "env/lib/x.py", "__pycache__/a.pyc"}) {
    put_file(launcher / path);
  }
  fs::create_directory_symlink("data", launcher / "link");
  mkfifo((launcher / "pipe").c_str(), 0600);
  EXPECT_THAT(list(launcher).paths, ElementsAre(" odd\n\xff", "data/big", "link", "sub/a.py", "sub/b.tmp", "train.py"));

  put_file(launcher / ".gitignore", "/data\n");
  put_file(launcher / "sub/.gitignore", "*.tmp\n");
  const Words expected{" odd\n\xff", ".gitignore", "link", "sub/.gitignore", "sub/a.py", "train.py"};
  EXPECT_EQ(list(launcher).paths, expected) << "in no repository";
  git(launcher, {"init"});
  EXPECT_EQ(list(launcher).paths, expected) << "before anything is added";
  git(launcher / "sub", {"init"});
  EXPECT_EQ(list(launcher).paths, expected) << "with a repository inside";
  git(launcher / "sub", {"-c", "user.name=a", "-c", "user.email=a@a.invalid", "commit", "--allow-empty", "-m", "a"});
  put_file(launcher / "deleted.py");
  git(launcher, {"add", "."});
  fs::remove(launcher / "deleted.py");
  EXPECT_EQ(list(launcher).paths, expected) << "with a submodule";
  EXPECT_THAT(list(launcher / "data").paths, ElementsAre("big")) << "in a folder that is ignored whole";

  environment["PATH"] = host;
  EXPECT_THAT(list(launcher).refusal, HasSubstr("needs git"));
}

TEST_F(Listing, RefusesTheHomeFolderAndNamesTheLargestFilesOfOneThatIsTooLarge) {
  EXPECT_THAT(list(host).refusal, HasSubstr("holds your keys"));
  EXPECT_THAT(list("/").refusal, HasSubstr("holds your keys"));
  for (const auto& [name, bytes] : {std::pair("a", 100 << 20), {"data/b", 400 << 20}}) {
    put_file(launcher / name);
    fs::resize_file(launcher / name, bytes);
  }
  EXPECT_EQ(list(launcher).refusal, "");
  put_file(launcher / "c", "1");
  EXPECT_THAT(list(launcher).refusal, HasSubstr("The largest files are data/b (400 MiB), a (100 MiB), c (1 byte)."));
}

}  // namespace
}  // namespace poseidon::launcher

#include "core/settings/config.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace poseidon {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

Config with(const std::string& key, const std::string& value) { return load_config({{key, value}}, {}); }

std::string error_of(const Settings& arguments, const Environment& environment = {}) {
  try {
    load_config(arguments, environment);
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

std::string repeat(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

TEST(Config, HasTheDocumentedDefaults) {
  const Settings expected = {{"worker_nodes", "unset"}, {"server_nodes", "unset"},
                             {"servers", "unset"},      {"roles", "unset"},
                             {"scheme", "auto"},        {"use_sfb", "true"},
                             {"block_size", "4194304"}, {"num_push_threads", "4"},
                             {"num_pull_threads", "8"}, {"staleness", "0"},
                             {"compression", "off"},    {"timeout", "30"},
                             {"stall_timeout", "1800"}, {"trace", ""}};
  EXPECT_EQ(shared_settings(load_config({}, {})), expected);
}

TEST(Config, EveryKeyReachesItsField) {
  const Settings arguments = {{"cluster_config", ""},
                              {"worker_nodes", "a, b ,a"},
                              {"server_nodes", "10.0.0.1,fe80::1%eth0"},
                              {"master_node", " m "},
                              {"pem_file", "../my key.pem"},
                              {"virtualenv", "envs/a,b"},
                              {"username", "ada"},
                              {"ssh_port", "2222"},
                              {"network", "eth1, 10.1.0.0/16"},
                              {"command", "python train.py --x 'a b'"},
                              {"ship", "yes"},
                              {"servers", "2"},
                              {"roles", "worker,ps"},
                              {"scheme", "sfb"},
                              {"use_sfb", "False"},
                              {"block-size", "64"},
                              {"num-push-threads", "1"},
                              {"num_pull_threads", "2"},
                              {"staleness", "3"},
                              {"compression", "12.5"},
                              {"timeout", "0.25"},
                              {"stall_timeout", "1e3"},
                              {"trace", "a b.json"},
                              {"distributed", "0"},
                              {"master_address", "tcp://[::1]:5555"},
                              {"client_id", "7"}};
  ASSERT_EQ(arguments.size(), setting_keys().size());
  const Config config = load_config(arguments, {});
  EXPECT_THAT(config.worker_nodes, ElementsAre("a", "b", "a"));
  EXPECT_THAT(config.server_nodes, ElementsAre("10.0.0.1", "fe80::1%eth0"));
  EXPECT_EQ(config.master_node, "m");
  EXPECT_EQ(config.pem_file, "../my key.pem");
  EXPECT_EQ(config.virtualenv, "envs/a,b");
  EXPECT_EQ(config.username, "ada");
  EXPECT_EQ(config.ssh_port, 2222);
  EXPECT_THAT(config.network, ElementsAre("eth1", "10.1.0.0/16"));
  EXPECT_EQ(config.command, "python train.py --x 'a b'");
  EXPECT_TRUE(config.ship);
  EXPECT_EQ(config.servers, 2);
  EXPECT_THAT(config.roles, ElementsAre(Role::worker, Role::server));
  EXPECT_EQ(config.scheme, "sfb");
  EXPECT_FALSE(config.use_sfb);
  EXPECT_EQ(config.block_size, 64U);
  EXPECT_EQ(config.num_push_threads, 1);
  EXPECT_EQ(config.num_pull_threads, 2);
  EXPECT_EQ(config.staleness, 3);
  EXPECT_EQ(config.compression, 12.5);
  EXPECT_EQ(config.timeout_s, 0.25);
  EXPECT_EQ(config.stall_timeout_s, 1000);
  EXPECT_EQ(config.trace, "a b.json");
  EXPECT_FALSE(config.distributed);
  EXPECT_EQ(config.master_address, "tcp://[::1]:5555");
  EXPECT_EQ(config.client_id, 7);
}

TEST(Config, TakesEachSpellingOfAValue) {
  for (const char* text : {"true", "True", "1", "t", "YES", "on"}) EXPECT_TRUE(with("use_sfb", text).use_sfb) << text;
  for (const char* text : {"false", "False", "0", "f", "no", "off"})
    EXPECT_FALSE(with("use_sfb", text).use_sfb) << text;
  for (const char* text : {"2097152", "2MB", "2MiB", " 2 mb ", "2M", "2048KiB", "0.001953125GB", "2097152B"}) {
    EXPECT_EQ(with("block_size", text).block_size, 2U << 20) << text;
  }
  for (const char* text : {"ps", "allreduce", "sfb", "auto"}) {
    EXPECT_EQ(shared_settings(with("scheme", text)).at("scheme"), text);
  }
  EXPECT_EQ(with("block_size", "8GiB").block_size, std::size_t{8} << 30);
  EXPECT_EQ(with("client_id", "-1").client_id, std::nullopt);
  EXPECT_EQ(with("staleness", "unbounded").staleness, std::nullopt);
  for (const char* off : {"off", "OFF", "False", "1", " 1.0 "}) EXPECT_EQ(with("compression", off).compression, 1);
  EXPECT_EQ(with("compression", "Auto").compression, std::nullopt);
  EXPECT_EQ(with("compression", "32").compression, 32);
  EXPECT_THAT(with("server_nodes", "").server_nodes, IsEmpty());
}

TEST(Config, RefusesABadValueByName) {
  const std::map<std::string, std::vector<std::string>> bad = {
      {"block_size", {"", "7", "-8", "8.5", "4 elephants", "MB", "nan", "inf", "4,096", "1e30", "4MB4"}},
      {"timeout", {"", "0", "-1", "nan", "inf", "30s", "1,5", "1e999", "1e10"}},
      {"servers", {"", "-1", "1.5", "two", "4294967297"}},
      {"num_push_threads", {"0", "1025"}},
      {"staleness", {"-1", "forever"}},
      {"compression", {"", "0", "0.25", "-8", "4097", "nan", "true", "32x"}},
      {"client_id", {"-2"}},
      {"use_sfb", {"", "2", "maybe"}},
      {"scheme", {"", "ring"}},
      {"roles", {"worker,chief", "worker,,ps"}},
      {"worker_nodes", {"a,", "a b", "-oOption", "<IP1>", "me@a", "a:22", "a;b", std::string(254, 'a')}},
      {"username", {"-l", "a b"}},
      {"command", {"", " "}},
      {"pem_file", {std::string("a\0b", 3)}},
      {"master_address", {"a:1", "5555", "tcp://a", "tcp://:1", "tcp://a:0", "tcp://a:65536", "tcp://5555"}}};
  for (const auto& [key, values] : bad) {
    for (const std::string& value : values) {
      EXPECT_THAT(error_of({{key, value}}), StartsWith("argument " + key + ": ")) << value;
    }
  }
  EXPECT_EQ(error_of({}, {{"POSEIDON_ROLES", "ps,chief"}}),
            R"(variable POSEIDON_ROLES: entry 2: expected one of "worker", "ps", but found "chief")");
}

TEST(Config, SuggestsTheNearestKey) {
  EXPECT_EQ(error_of({{"blocksize", "8"}}), R"(unknown setting "blocksize"; did you mean "block_size"?)");
  EXPECT_THAT(error_of({{"Scheme", "ps"}}), HasSubstr(R"(did you mean "scheme"?)"));
  EXPECT_THAT(error_of({{"block-size", "8"}, {"block_size", "16"}}), HasSubstr("block_size is given twice"));
}

TEST(Config, RefusesOnlyVariablesThatNearlyMatch) {
  for (const char* name : {"POSEIDON_BLOCKSIZE", "POSEIDON_block_size", "POSEIDON_BLOKC_SIEZ"}) {
    EXPECT_THAT(error_of({}, {{name, "8"}}), HasSubstr("did you mean POSEIDON_BLOCK_SIZE?")) << name;
  }
  for (const char* name : {"POSEIDON_SERVICE_HOST", "POSEIDON_SERVICE_PORT", "POSEIDON_PORT", "POSEIDON_MASTER_PORT",
                           "POSEIDON_WORKER_PORT", "POSEIDON_SERVER_PORT", "POSEIDON_PORT_22_TCP_ADDR",
                           "POSEIDON_TOKEN", "POSEIDON_BUILD_DIR", "POSEIDON_", "SCHEME"}) {
    EXPECT_EQ(error_of({}, {{name, "x"}}), "no error") << name;
  }
}

TEST(Config, ReadsTheProcessEnvironment) {
  setenv("CONFIG_TEST_VARIABLE", "a=b", 1);
  EXPECT_EQ(process_environment().at("CONFIG_TEST_VARIABLE"), "a=b");
}

TEST(Config, SharedSettingsIgnoreSpellingAndWhatIsPerRank) {
  const Config one = load_config({{"block_size", "1KiB"}, {"timeout", "2.0"}, {"client_id", "0"}}, {});
  const Config other = load_config({{"block_size", "1024"}, {"timeout", "2"}, {"client_id", "1"}}, {});
  EXPECT_EQ(shared_settings(one), shared_settings(other));

  const Settings changes = {{"worker_nodes", "a"}, {"server_nodes", "a"},      {"servers", "0"},
                            {"roles", "ps"},       {"scheme", "ps"},           {"use_sfb", "0"},
                            {"block_size", "8"},   {"num_push_threads", "1"},  {"num_pull_threads", "1"},
                            {"timeout", "30.001"}, {"staleness", "unbounded"}, {"stall_timeout", "1"}};
  const Settings defaults = shared_settings({});
  for (const auto& [key, value] : changes)
    EXPECT_NE(shared_settings(with(key, value)).at(key), defaults.at(key)) << key;
}

TEST(Config, RanksCompareTheServersNamesBecauseRolesFollowFromThem) {
  for (const int before : {1, 4096}) {
    const Settings one = shared_settings(with("server_nodes", repeat("node,", before) + "a"));
    EXPECT_NE(one, shared_settings(with("server_nodes", repeat("node,", before) + "b")));
    EXPECT_LT(one.at("server_nodes").size(), 100U);
  }
}

class ConfigFile : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directory(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  [[nodiscard]] std::string path_of(const std::string& name) const { return folder_ + name; }

  [[nodiscard]] std::string write(const std::string& name, const std::string& text) const {
    std::ofstream(path_of(name), std::ios::binary) << text;
    return path_of(name);
  }

  [[nodiscard]] Config read(const std::string& name, const std::string& text) const {
    return with("cluster_config", write(name, text));
  }

  /// The error, less the folder.
  [[nodiscard]] std::string refusal(const std::string& name, const std::string& text) const {
    const std::string error = error_of({{"cluster_config", write(name, text)}});
    return error.starts_with(folder_) ? error.substr(folder_.size()) : error;
  }

 private:
  std::string folder_ = testing::TempDir() + "poseidon-config-" + std::to_string(getpid()) + "/";
};

TEST_F(ConfigFile, ArgumentsBeatVariablesWhichBeatTheFile) {
  const std::string path = write("c.toml", "servers = 1\ntimeout = 1\nblock_size = 16\nscheme = 'ps'");
  const Config config = load_config({{"servers", "3"}}, {{"POSEIDON_CLUSTER_CONFIG", path},
                                                         {"POSEIDON_SERVERS", "2"},
                                                         {"POSEIDON_TIMEOUT", "2"},
                                                         {"POSEIDON_SCHEME", ""}});
  EXPECT_EQ(config.servers, 3);
  EXPECT_EQ(config.timeout_s, 2);
  EXPECT_EQ(config.block_size, 16U);
  EXPECT_EQ(config.scheme, "ps");
  EXPECT_EQ(load_config({{"cluster-config", path}}, {{"POSEIDON_CLUSTER_CONFIG", path_of("absent")}}).servers, 1);
}

TEST_F(ConfigFile, FilesAsPeopleSaveThemReadLikeCleanOnes) {
  const std::string bom = "\xEF\xBB\xBF";
  const Config toml = read("c.toml", bom +
                                         "# it's [[\r\nworker_nodes = [\r\n ' a ', # one\r\n \"b\",\r\n]\r\n"
                                         "timeout = 0.5\r\nuse_sfb = false\r\nblock_size = 1_024\r\n");
  const Config json =
      read("C.JSON", bom +
                         "// hosts\r\n{\"worker_nodes\": [\" a \", /* one */ \"b\"], \"pem_file\": null,"
                         "\r\n\"timeout\": 0.5, \"use_sfb\": false, \"block_size\": 1024.0}\r\n");
  for (const Config& config : {toml, json}) {
    EXPECT_THAT(config.worker_nodes, ElementsAre("a", "b"));
    EXPECT_EQ(config.timeout_s, 0.5);
    EXPECT_FALSE(config.use_sfb);
    EXPECT_EQ(config.block_size, 1024U);
    EXPECT_EQ(config.pem_file, "");
  }
}

TEST_F(ConfigFile, UsernameIsUbuntuOnlyForJson) {
  EXPECT_EQ(read("c.json", "{}").username, "ubuntu");
  EXPECT_EQ(read("c.json", R"({"username": "ada"})").username, "ada");
  EXPECT_EQ(read("c.toml", "# No keys.").username, "");
  EXPECT_EQ(load_config({}, {}).username, "");
}

TEST_F(ConfigFile, ErrorsGiveTheFileTheLineAndTheCause) {
  struct Case {
    const char* name;
    const char* text;
    const char* start;
  };
  const std::vector<Case> cases = {
      {"c.toml", "\nsheme = 'ps'", R"(c.toml:2: unknown setting "sheme"; did you mean "scheme"?)"},
      {"c.json", "{\n\"sheme\": null}", R"(c.json:2: unknown setting "sheme"; did you mean "scheme"?)"},
      {"c.toml", "\n\ntimeout = -1", "c.toml:3: timeout: expected a number of seconds"},
      {"c.json", "{\"servers\": 1,\n\n\"timeout\": true}", "c.json:3: timeout: expected a number of seconds"},
      {"c.toml", "servers = 1\nservers = 2", "c.toml:2: not valid TOML"},
      {"c.json", "{\"servers\": 1,\n\"servers\": 2}", R"(c.json:2: "servers" is already set on line 1)"},
      {"c.toml", "\nscheme = ps", "c.toml:2: not valid TOML"},
      {"c.json", "{\"servers\": 1,\n}", "c.json:2: not valid JSON: syntax error"},
      {"c.json", "{\"timeout\": 1e999}", "c.json:1: not valid JSON: number overflow"},
      {"c.json", "{}\n{}", "c.json:2: not valid JSON"},
      {"c.toml", "", "c.toml: the settings file is empty"},
      {"c.json", "[]", "c.json: expected one JSON object"},
      {"c.toml", "\n[cluster]\nservers = 1", R"(c.toml:2: "cluster" must be text)"},
      {"c.json", R"({"cluster": {"servers": 1}})", R"(c.json:1: "cluster" must be text)"},
      {"c.toml", "worker_nodes = [1.10]", R"(c.toml:1: "worker_nodes" must be text)"},
      {"c.json", R"({"worker_nodes": ["a", null]})", R"(c.json:1: "worker_nodes" must be text)"},
      {"c.toml", "master_node = 1.10", "c.toml:1: master_node: expected text in quotes"},
      {"c.toml", "command = ['a', 'b']", "c.toml:1: command: expected text in quotes, but found a list"},
      {"c.toml", "worker_nodes = 2", "c.toml:1: worker_nodes: expected a list, but found 2"},
      {"c.toml", "cluster_config = 'd.toml'", "c.toml:1: cluster_config is an argument or a variable"}};
  for (const Case& bad : cases) EXPECT_THAT(refusal(bad.name, bad.text), StartsWith(bad.start)) << bad.text;
  EXPECT_THAT(refusal("config", "{}"), HasSubstr("end its name in .json"));
  EXPECT_THAT(error_of({{"cluster_config", path_of("absent")}}),
              HasSubstr("absent: cannot read the settings: No such"));
  EXPECT_THAT(error_of({{"cluster_config", path_of("")}}), HasSubstr("Is a directory"));
}

TEST_F(ConfigFile, TakesListsUpToTheLimit) {
  const auto hosts = [](int count) { return "[" + repeat(R"("10.0.0.1",)", count - 1) + R"("last"])"; };
  EXPECT_EQ(read("c.toml", "worker_nodes = " + hosts(4096)).worker_nodes.size(), 4096U);
  EXPECT_EQ(read("c.json", R"({"worker_nodes": )" + hosts(65536) + "}").worker_nodes.size(), 65536U);
  EXPECT_EQ(refusal("c.json", R"({"worker_nodes": )" + hosts(65537) + "}"),
            "c.json:1: worker_nodes: the list is over the limit of 65536 entries");
}

TEST_F(ConfigFile, RefusesWhatIsTooLargeOrTooDeep) {
  EXPECT_THAT(refusal("c.toml", std::string((4 << 20) + 1, ' ')), HasSubstr("over the limit of 4 MiB"));
  EXPECT_THAT(refusal("c.json", R"({"roles": )" + std::string(1000000, '[')), HasSubstr("no nesting"));
  EXPECT_THAT(refusal("c.toml", "roles = " + std::string(1000000, '[')), HasSubstr("maximum nested value depth"));
  for (const std::string& text :
       {repeat("a.", 500000) + "a = 1", "[" + repeat("',='.", 500000) + "a]", "a = {" + repeat("a.", 500000),
        repeat("[[a]]\n", 500000), "a = {b = '''\nc = ''', " + repeat("a.", 500000) + "a = 1}",
        "a = [" + repeat("\n{" + repeat("a.", 900) + "a = [", 100)}) {
    EXPECT_THAT(refusal("c.toml", text), HasSubstr("over the limit of 1000 sections and dots in keys"));
  }
  const std::string hosts = repeat("'10.0.0.1',", 4096);
  for (const std::string& list : {hosts + "] # n=4096", "\n" + hosts + "\n]\n# server_nodes = [" + hosts + "]"}) {
    EXPECT_EQ(read("c.toml", "worker_nodes = [" + list).worker_nodes.size(), 4096U);
  }
  EXPECT_LT(refusal("c.json", "{\"" + std::string(100000, 'a')).size(), 400U);
  EXPECT_LT(refusal("c.toml", std::string(100000, 'a') + " = 1").size(), 400U);
}

TEST_F(ConfigFile, TakesAnyEndsOfLines) {
  EXPECT_EQ(read("c.toml", "# Old Macs\rservers = 2\r\ntimeout = 5\r").servers, 2);
  EXPECT_EQ(read("c.json", "{ // Old Macs\r\"servers\": 2}").servers, 2);
}

TEST_F(ConfigFile, TextAndCommentsAreNotNesting) {
  const std::string deep = repeat("[.", 20);
  EXPECT_EQ(read("c.toml", "# " + deep + "\ncommand = \"\\\"" + deep + "\"").command, "\"" + deep);
  EXPECT_EQ(read("c.toml", "pem_file = 'a\\'\ncommand = '''\n'" + deep + "'''").command, "'" + deep);
}

}  // namespace
}  // namespace poseidon

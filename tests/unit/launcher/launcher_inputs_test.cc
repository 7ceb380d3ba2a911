// What the launcher makes of a user's variables and code, and of a caller's bytes.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <random>

#include "launcher/net/tls_connection.h"
#include "launcher/os/token.h"
#include "launcher/os/variables.h"
#include "launcher/preflight/code_files.h"

namespace poseidon::launcher {
namespace {

TEST(Credentials, AreKnownByTheirNamesOrTheirUrls) {
  for (const char* name : {"HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "TF_VAR_region",
                           "TF_TOKEN_app_terraform_io", "CLEARML_API_ACCESS_KEY", "MLFLOW_TRACKING_PASSWORD"}) {
    EXPECT_TRUE(is_credential(name, "word")) << name;
  }
  for (const char* name : {"TOKENIZERS_PARALLELISM", "HF_TOKEN_PATH", "NCCL_IB_PKEY", "MAX_TOKENS", "PYTHONPATH"}) {
    EXPECT_FALSE(is_credential(name, "word")) << name;
  }
  EXPECT_FALSE(is_credential("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True"));
  for (const char* url : {"https://me:word@host/a", "redis://:word@host", "https://word@host", "s3://me:a/b@host",
                          "http://a https://host/?x=1&api_key=word", "https://host/file?sig=word"}) {
    EXPECT_TRUE(is_credential("HF_ENDPOINT", url)) << url;
  }
  for (const char* url : {"https://host:8080/a", "https://host/@me?page=2", "me@host", "://"}) {
    EXPECT_FALSE(is_credential("HF_ENDPOINT", url)) << url;
  }
}

TEST(Variables, APatternTakesACredentialOnlyIfItReadsLikeOne) {
  const Environment all{{"MY_A", "a"}, {"MY_TOKEN", "t"}, {"POSEIDON_TOKEN", "p"}, {"OMPI_X", "x"}};
  EXPECT_EQ(named_variables(all, {"*"}), (Environment{{"MY_A", "a"}}));
  EXPECT_EQ(named_variables(all, {"*_TOKEN", "NONE_*"}), (Environment{{"MY_TOKEN", "t"}}));
  EXPECT_EQ(named_variables(all, {"MY_A=b", "MY_?"}), (Environment{{"MY_A", "b"}}));
  for (const char* word : {"MY_*=1", "A B*", "POSEIDON_TOKEN", ""}) EXPECT_THROW(named_variables(all, {word}), Error);
}

TEST(Imports, AreFoundInEveryFormAndNotInText) {
  const std::string source = R"(import a.b as x, c  # import no
"""
import no
"""
from .d import (e as no,
    f,)
if x: import g; s = 'it\'s'; from .. import h
import i, \
  j
)";
  EXPECT_THAT(imports_of(source), testing::ElementsAre("a.b", "c", ".d", ".d.e", ".d.f", "g", "..", "..h", "i", "j"));
}

TEST(Imports, AnyTextThatEndsInAStatementGivesIt) {
  const Words pieces{"import ", "from ", "a",  ".",  ",",     "\n",   ";",
                     "#",       " ",     "()", "''", "'\\''", "\\\n", "\"\"\"'\"\"\""};
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string source;
    for (std::size_t count = random() % 12; count > 0; --count) source += pieces[random() % pieces.size()] + ' ';
    imports_of(source.substr(0, random() % (source.size() + 1)));
    if (source.find('#') != std::string::npos) continue;
    EXPECT_THAT(imports_of(source + "\nimport last"), testing::Contains("last")) << source;
  }
}

TEST(CodeFiles, AreWhatTheCommandRunsAndReadsButNotTheHostsOwn) {
  namespace fs = std::filesystem;
  std::string folder = fs::temp_directory_path() / "poseidon-code-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  const std::map<std::string, std::string> files{{"bin/go.sh", "#!/bin/sh\npython 'my train.py' # flags.txt"},
                                                 {"bin/tool", "#!/bin/sh"},
                                                 {"my train.py", "import os, shared.util"},
                                                 {"lib/shared/util.py", "from .more import x"},
                                                 {"lib/shared/more.py", "from . import util"},
                                                 {"setup.sh", ""},
                                                 {"flags.txt", ""},
                                                 {"a.json", ""}};
  for (const auto& [name, text] : files) {
    fs::create_directories((fs::path(folder) / name).parent_path());
    std::ofstream(fs::path(folder) / name) << text;
  }
  fs::permissions(folder + "/bin/go.sh", fs::perms::owner_all);
  const auto names_for = [&](const std::string& line) {
    const Workload workload{{line}, true, folder, "", "", ""};
    Words names;
    for (const auto& file : find_code_files(workload, {{"PATH", folder + "/bin"}, {"PYTHONPATH", "lib"}}).digests)
      names.push_back(file.first);
    return join(names, ",");
  };
  EXPECT_EQ(names_for("go.sh"), "go.sh,my train.py,shared/more.py,shared/util.py");
  EXPECT_EQ(names_for("env A=1 bash -ec 'cd lib && python -m shared.more'"), "shared/more.py,shared/util.py");
  EXPECT_EQ(names_for("train @flags.txt a.json"), "a.json,flags.txt");
  EXPECT_EQ(names_for("train --data-config=flags.txt"), "flags.txt");
  EXPECT_EQ(names_for("train flags.txt --train_data a.json --out=a.json > a.json"), "");
  EXPECT_EQ(names_for(". " + folder + "/setup.sh; " + folder + "/bin/tool"), "");
  fs::remove_all(folder);
}

struct TlsPair {
  TlsPair(std::string_view callers_token, std::string_view callers_purpose)
      : caller(Descriptor(ends[0]), callers_token, callers_purpose, true),
        called(Descriptor(ends[1]), "token", "purpose", false) {}

  /// What the called side hears.
  std::vector<Json> carry(const Json& message) {
    caller.post(message);
    std::vector<Json> heard;
    for (int turn = 0; turn < 1000 && heard.empty(); ++turn, caller.take()) heard = called.take();
    return heard;
  }

  std::array<int, 2> ends = [] {
    std::array<int, 2> made{};
    socketpair(AF_UNIX, SOCK_STREAM, 0, made.data());
    return made;
  }();
  TlsConnection caller;
  TlsConnection called;
};

TEST(TlsConnection, CarriesMessagesOfAnySizeWithoutWaiting) {
  TlsPair pair("token", "purpose");
  for (const std::size_t size : {0, 1, 16384, 3 << 20}) {
    const std::vector<Json> heard = pair.carry({{"text", std::string(size, 'x')}});
    ASSERT_EQ(heard.size(), 1U);
    EXPECT_EQ(heard[0].value("text", "").size(), size);
  }
}

TEST(TlsConnection, TakesNoOtherTokenNorTheReadTokenNorOneForAnotherPurpose) {
  for (const auto& [token, purpose] : {std::pair<std::string, std::string>("other", "purpose"),
                                       {read_token_of("token"), "purpose"},
                                       {"token", "other"}}) {
    TlsPair pair(token, purpose);
    EXPECT_TRUE(pair.carry({{"run", "true"}}).empty());
    EXPECT_TRUE(pair.caller.has_other_token() && pair.called.has_other_token());
    EXPECT_FALSE(pair.caller.is_trusted() || pair.called.is_trusted());
  }
}

}  // namespace
}  // namespace poseidon::launcher

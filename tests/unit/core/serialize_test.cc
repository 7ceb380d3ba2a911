#include "core/base/serialize.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <string>

namespace poseidon {
namespace {

struct Nested {
  bool flag = false;
  std::vector<double> numbers;
  std::map<std::string, std::vector<std::pair<int, std::string>>> table;

  bool operator==(const Nested&) const = default;
  static auto fields(auto& self) { return std::tie(self.flag, self.numbers, self.table); }
};

TEST(Serialize, GivesBackRandomValuesAndRefusesEveryShorterRunOfBytes) {
  std::mt19937_64 generator(1);
  const auto text = [&] { return std::string(generator() % 4, static_cast<char>(generator() % 3)); };
  for (std::size_t count = 0; count < 12; ++count) {
    std::vector<Nested> values(count % 4);
    for (Nested& value : values) {
      value = {generator() % 2 == 0, std::vector(generator() % 3, static_cast<double>(generator())), {}};
      for (auto left = generator() % 5; left > 0; --left) value.table[text()].emplace_back(generator() % 9, text());
    }
    const ByteString bytes = serialize(values);
    EXPECT_EQ(deserialize<std::vector<Nested>>(bytes), values);
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_THROW(deserialize<std::vector<Nested>>(ConstBytes(bytes).first(size)), Error);
    }
  }
}

}  // namespace
}  // namespace poseidon

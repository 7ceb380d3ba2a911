// How psd_run's processes talk to one another: in words of the form key=value.
//
// Values are percent-encoded, and no word starts with a dash. So any bytes pass unchanged through mpirun's parser of
// arguments, through whichever login shell a host has, and within a line that shares its stream with other output.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace poseidon::launcher {

class Fields {
 public:
  using Field = std::pair<std::string, std::string>;

  Fields() = default;
  Fields(std::initializer_list<Field> fields) : fields_(fields) {}

  /// A key may repeat.
  Fields& add(std::string key, std::string value);
  Fields& add_each(const std::string& key, std::span<const std::string> values);

  [[nodiscard]] bool empty() const { return fields_.empty(); }
  [[nodiscard]] const std::vector<Field>& pairs() const { return fields_; }
  [[nodiscard]] bool has(std::string_view key) const;
  /// The key's first value: empty, or 0, if it has none.
  [[nodiscard]] std::string text(std::string_view key) const;
  [[nodiscard]] std::int64_t number(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> all(std::string_view key) const;

  [[nodiscard]] std::vector<std::string> words() const;
  static Fields from_words(std::span<const std::string> words);

  /// The words behind a marker, and a newline.
  [[nodiscard]] std::string line() const;
  /// Empty if the line has no marker.
  static Fields from_line(std::string_view line);

 private:
  void add_word(std::string_view word);

  std::vector<Field> fields_;
};

}  // namespace poseidon::launcher

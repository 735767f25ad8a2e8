// The values of flags, from the command line and from whatever stands in for it.
#pragma once

#include <boost/program_options/options_description.hpp>
#include <charconv>
#include <set>
#include <string>
#include <vector>

#include "train_demo/errors.hpp"
#include "train_demo/options.hpp"

namespace train {

class Flags {
 public:
  Flags(const std::vector<std::string>& arguments, const boost::program_options::options_description& known);

  // For flags that have no value yet.
  void add_defaults(const FlagValues& values) { values_.insert(values.begin(), values.end()); }

  bool has(const std::string& name) const { return values_.contains(name); }
  bool is_on(const std::string& name) const { return has(name) && (*this)[name] == kOn; }
  bool on_command_line(const std::string& name) const { return typed_.contains(name); }
  const std::string& operator[](const std::string& name) const { return values_.at(name); }
  // All values of the one flag that takes several.
  const std::vector<std::string>& list() const { return list_; }

  // These leave `value` as it is if the flag was not given.
  template <class T>
  void read_whole(const std::string& name, T& value, std::type_identity_t<T> low,
                  std::type_identity_t<T> high) const {
    if (has(name) && !(parse(name, value) && value >= low && value <= high)) {
      refuse("--", name, " must be a whole number from ", low, " to ", high, ", not '", (*this)[name], "'.");
    }
  }
  void read_positive(const std::string& name, double& value, int high) const;
  void read_number(const std::string& name, double& value, std::int64_t below) const;  // From zero on.
  void read_path(const std::string& name, std::filesystem::path& value) const;

  // On the command line alone, so that one config file serves training and evaluation.
  void forbid(const std::string& name, std::string_view when) const;
  void forbid(const boost::program_options::options_description& group, std::string_view when) const;

 private:
  template <class T>
  bool parse(const std::string& name, T& number) const {
    const std::string& value = (*this)[name];
    const char* const end = value.data() + value.size();
    const std::from_chars_result result = std::from_chars(value.data(), end, number);
    return result.ec == std::errc() && result.ptr == end;
  }

  FlagValues values_;
  std::set<std::string> typed_;
  std::vector<std::string> list_;
};

}  // namespace train

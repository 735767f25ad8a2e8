#include "train_demo/flags.hpp"

#include <boost/program_options/parsers.hpp>
#include <cstdlib>

namespace train {

namespace po = boost::program_options;

Flags::Flags(const std::vector<std::string>& arguments, const po::options_description& known) {
  constexpr int kStyle = po::command_line_style::unix_style & ~po::command_line_style::allow_guessing;
  try {
    const po::parsed_options parsed = po::command_line_parser(arguments).options(known).style(kStyle).run();
    for (const po::option& flag : parsed.options) {
      const std::string value = flag.value.empty() ? kOn : flag.value.front();
      if (flag.position_key >= 0) refuse("The argument '", value, "' belongs to no flag; see --help.");
      if (value.starts_with("--")) refuse("--", flag.string_key, " needs a value before ", value, ".");
      values_[flag.string_key] = value;
      typed_.insert(flag.string_key);
      if (known.find(flag.string_key, false).semantic()->max_tokens() > 1)
        list_.insert(list_.end(), flag.value.begin(), flag.value.end());
    }
  } catch (const po::error& error) {
    refuse("The command line is wrong: ", error.what(), "; see --help.");
  }
}

void Flags::read_positive(const std::string& name, double& value, int high) const {
  if (!has(name) || (parse(name, value) && static_cast<float>(value) > 0 && value <= high)) return;
  refuse("--", name, " must be a number above 0 and at most ", high, ", not '", (*this)[name], "'.");
}

void Flags::read_number(const std::string& name, double& value, std::int64_t below) const {
  if (!has(name) || (parse(name, value) && value >= 0 && value < static_cast<double>(below))) return;
  refuse("--", name, " must be a number from 0 to below ", below, ", not '", (*this)[name], "'.");
}

void Flags::read_path(const std::string& name, std::filesystem::path& value) const {
  if (!has(name)) return;
  const std::string given = (*this)[name];
  if (given.empty()) refuse("--", name, " is empty; give a path.");
  value = given;
  // No shell has expanded the ~ in a config file, or in --out=~/run.
  if (given != "~" && !given.starts_with("~/")) return;
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') refuse("--", name, " starts with ~, but HOME is not set.");
  value = home + given.substr(1);
}

void Flags::forbid(const std::string& name, std::string_view when) const {
  if (on_command_line(name)) refuse("--", name, " does not apply ", when, ".");
}

void Flags::forbid(const po::options_description& group, std::string_view when) const {
  for (const auto& flag : group.options()) forbid(flag->long_name(), when);
}

}  // namespace train

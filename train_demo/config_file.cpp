#include "train_demo/config_file.hpp"

#include <iconv.h>

#include <algorithm>
#include <boost/property_tree/ini_parser.hpp>
#include <cerrno>
#include <fstream>
#include <memory>
#include <sstream>
#include <system_error>

#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace po = boost::program_options;

constexpr std::size_t kMaxConfigBytes = 1 << 16;

std::string from_utf16(std::string bytes, const std::string& file) {
  iconv_t opened = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(opened) == -1) refuse(file, " is in UTF-16; save it as UTF-8.");
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string result(2 * bytes.size(), '\0');
  char *in = bytes.data(), *out = result.data();
  std::size_t unread = bytes.size(), room = result.size();
  iconv(converter.get(), &in, &unread, &out, &room);
  if (unread > 0) refuse(file, " is not valid UTF-16.");
  return result.substr(0, result.size() - room);
}

std::string read_text(const std::filesystem::path& path, const std::string& file) {
  std::ifstream in(path, std::ios::binary);
  std::string bytes(kMaxConfigBytes + 1, '\0');
  in.read(bytes.data(), std::ssize(bytes));
  if (!in.is_open() || in.bad())
    refuse(file, " cannot be read: ", std::generic_category().message(errno), ".");
  bytes.resize(in.gcount());
  if (bytes.size() > kMaxConfigBytes)
    refuse(file, " is larger than the limit of ", kMaxConfigBytes, " bytes.");
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) bytes = from_utf16(bytes, file);
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  if (bytes.find('\0') != std::string::npos) refuse(file, " is not text; save it as UTF-8.");
  if (bytes.find('\n') == std::string::npos) std::ranges::replace(bytes, '\r', '\n');
  return bytes;
}

// Blanks them, so that their names can repeat or be a key's, and the lines keep their numbers.
std::string without_sections(const std::string& contents) {
  std::istringstream in(contents);
  std::string result;
  for (std::string line; std::getline(in, line); result += '\n') {
    const std::size_t open = line.find('[');
    if (open != line.find_first_not_of(" \t") || line.find(']', open) == std::string::npos) result += line;
  }
  return result;
}

// Without its quotes, or the comment after it. `where` starts a sentence.
std::string bare_value(const std::string& value, bool is_path, const std::string& where) {
  if (value.starts_with('"') || value.starts_with('\'')) {
    const std::size_t close = value.find(value.front(), 1);
    const std::size_t rest = value.find_first_not_of(" \t", close + 1);
    if (close == std::string::npos || (rest != std::string::npos && value[rest] != ';' && value[rest] != '#'))
      refuse(where, " has quotes that do not enclose its value.");
    return value.substr(1, close - 1);
  }
  const std::size_t comment = value.find_first_of(";#");
  if (comment == std::string::npos) return value;
  if (is_path)
    refuse(where, " has a '", value[comment], "', which may start a comment; put the path in quotes.");
  return comment == 0 ? "" : value.substr(0, value.find_last_not_of(" \t", comment - 1) + 1);
}

std::string switch_value(const std::string& value, const std::string& where) {
  const std::string word = lower_case(value);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return kOn;
  if (word == "false" || word == "no" || word == "off" || word == "0") return kOff;
  refuse(where, " must be true or false, not '", printable(value), "'.");
}

void add_entry(const std::string& key, const std::string& value, const po::options_description& known,
               const std::string& file, FlagValues& values) {
  std::string name = lower_case(key.starts_with("--") ? key.substr(2) : key);
  std::ranges::replace(name, '_', '-');
  const std::string where = text("In ", file, ", '", printable(key), "'");
  const auto flag =
      std::ranges::find(known.options(), name, [](const auto& each) { return each->long_name(); });
  if (flag == known.options().end()) refuse(where, " is not a flag; see --help.");
  const unsigned tokens = (*flag)->semantic()->max_tokens();
  if (name == "config" || tokens > 1) refuse(where, " belongs on the command line.");
  const std::string kind = (*flag)->format_parameter();
  const std::string bare = bare_value(value, kind == "DIR" || kind == "FILE", where);
  if (!values.emplace(name, tokens == 0 ? switch_value(bare, where) : bare).second)
    refuse(where, " is set twice.");
}

}  // namespace

FlagValues read_config_file(const std::filesystem::path& path, const po::options_description& known) {
  const std::string file = in_quotes(path);
  std::istringstream lines(without_sections(read_text(path, file)));
  boost::property_tree::ptree tree;
  try {
    boost::property_tree::read_ini(lines, tree);
  } catch (const boost::property_tree::ini_parser_error& error) {
    refuse("Line ", error.line(), " of ", file, " is wrong: ", error.message(), ".");
  }
  FlagValues values;
  for (const auto& [key, entry] : tree) add_entry(key, entry.data(), known, file, values);
  return values;
}

}  // namespace train

#include "train_demo/data/names.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "train_demo/errors.hpp"

namespace train {
namespace {

// The bytes of the printable character that `rest` starts with, or zero.
std::size_t character_bytes(std::string_view rest) {
  const auto lead = static_cast<std::uint8_t>(rest[0]);
  const std::size_t bytes = std::countl_one(lead);
  if (bytes == 0) return lead >= ' ' && lead != 0x7f ? 1 : 0;
  if (bytes == 1 || bytes > 4 || bytes > rest.size()) return 0;
  char32_t code = lead & (0x7fU >> bytes);
  for (const char byte : rest.substr(1, bytes - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6U | (byte & 0x3f);
  }
  constexpr std::array<char32_t, 3> kLowest{0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= kLowest[bytes - 2] && code <= 0x10ffff && !surrogate ? bytes : 0;
}

}  // namespace

std::string printable(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result;
  while (!name.empty()) {
    const std::size_t bytes = character_bytes(name);
    if (bytes == 0) {
      const auto byte = static_cast<std::uint8_t>(name[0]);
      result += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    }
    result += name.substr(0, bytes);
    name.remove_prefix(std::max<std::size_t>(bytes, 1));
  }
  return result;
}

std::string in_quotes(const std::filesystem::path& path) { return text("'", printable(path.native()), "'"); }

std::string listed(const std::vector<std::string>& items) {
  constexpr std::size_t kMostShown = 6;
  std::string result;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (i == kMostShown) return text(result, " and ", items.size() - i, " more");
    if (i > 0) result += i + 1 == items.size() ? " and " : ", ";
    result += items[i];
  }
  return result;
}

std::string lower_case(std::string_view name) {
  std::string result(name);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

std::string extension_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string_view::npos ? "" : lower_case(name.substr(dot + 1));
}

}  // namespace train

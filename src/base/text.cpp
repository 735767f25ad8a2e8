#include "base/text.hpp"

#include <array>
#include <charconv>

namespace twinfuse::core {

std::string shortest(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

std::string shape_text(const Shape& shape) {
  std::string out = "[";
  for (const std::int64_t extent : shape) out += (out.size() > 1 ? ", " : "") + std::to_string(extent);
  return out + "]";
}

std::string join_path(std::string_view parent, std::string_view child) {
  return std::string(parent).append(parent.empty() || child.empty() ? "" : ".").append(child);
}

bool at_or_below(std::string_view path, std::string_view ancestor) {
  return ancestor.empty() || path == ancestor || (path.starts_with(ancestor) && path[ancestor.size()] == '.');
}

}  // namespace twinfuse::core

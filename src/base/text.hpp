// Building sentences, and throwing them.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

#include "twinfuse/error.hpp"
#include "twinfuse/tensor.hpp"

namespace twinfuse::core {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, text(parts...));
}

// Throws ErrorCode::kInvalidArgument unless `holds`.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(ErrorCode::kInvalidArgument, parts...);
}

// The fewest digits that read back as the same value.
std::string shortest(double value);

// "[8, 56, 56, 64]"
std::string shape_text(const Shape& shape);

// Paths are names joined by dots. Either part may be empty.
std::string join_path(std::string_view parent, std::string_view child);
bool at_or_below(std::string_view path, std::string_view ancestor);

}  // namespace twinfuse::core

// An op's name in reports and profiles.
#pragma once

#include <string>

namespace twinfuse::core {

// An op's kind and fusions: what describe() gives, without the shape.
inline std::string short_name(const std::string& op) { return op.substr(0, op.find(' ')); }

}  // namespace twinfuse::core

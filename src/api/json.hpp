#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace twinfuse {

using Json = nlohmann::ordered_json;

// Names come from users, so bytes that are not UTF-8 are replaced rather than refused.
template <class AnyJson>
std::string json_line(const AnyJson& value) {
  return value.dump(-1, ' ', false, AnyJson::error_handler_t::replace);
}

}  // namespace twinfuse

#pragma once

#include <string>
#include <string_view>

namespace twinfuse::core {

// A word of the user's input, in quotes and fit for a one-line message. Shows bytes that are not printable
// ASCII, since a look-alike character is a likely cause of the error.
inline std::string quote(std::string_view word, std::size_t longest = 60) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string out = "'";
  for (const unsigned char byte : word.substr(0, longest)) {
    if (byte >= ' ' && byte <= '~') {
      out += static_cast<char>(byte);
    } else {
      out += {'\\', 'x', kHex[byte / 16], kHex[byte % 16]};
    }
  }
  return out + (word.size() > longest ? "...'" : "'");
}

}  // namespace twinfuse::core

// Names of files and classes.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace train {

// Valid UTF-8 on one line: a control character or a byte that is not UTF-8 becomes \xNN.
std::string printable(std::string_view name);

// For messages.
std::string in_quotes(const std::filesystem::path& path);
// "a, b and c", or the first few and how many more.
std::string listed(const std::vector<std::string>& items);

// Of ASCII letters alone.
std::string lower_case(std::string_view name);
// What follows the last dot, in lower case.
std::string extension_of(std::string_view name);

}  // namespace train

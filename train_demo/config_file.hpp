#pragma once

#include <boost/program_options/options_description.hpp>
#include <filesystem>

#include "train_demo/options.hpp"

namespace train {

// An INI file of `flag = value` lines, in UTF-8 or, with a byte order mark, UTF-16. Sections mean nothing.
FlagValues read_config_file(const std::filesystem::path& path,
                            const boost::program_options::options_description& known);

}  // namespace train

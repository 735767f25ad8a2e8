#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "twinfuse/verify.hpp"

namespace twinfuse::cli {

enum class Command { kHelp, kVersion, kCheck, kExplain, kRun, kDoctor };

struct Arguments {
  Command command = Command::kHelp;
  std::string subject = {};  // The spec's words, joined; or a file's name.
  bool json = false;
  ContextOptions context = {};

  // check
  std::vector<BackendChoice> backends = {};
  std::optional<std::uint64_t> seed = {};
  std::optional<InputKind> data = {};
  std::optional<std::string> save = {};

  // explain
  bool profile = false;

  // run
  std::string in = {};
  std::string out = {};
};

// `words` come after the program's name. Throws ErrorCode::kInvalidArgument.
Arguments parse_arguments(const std::vector<std::string>& words);
std::string help_text();

[[noreturn]] void reject(const std::string& sentence);

}  // namespace twinfuse::cli

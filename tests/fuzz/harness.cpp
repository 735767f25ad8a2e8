#include "harness.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>

namespace twinfuse::test {

void expect(bool holds, std::string_view property, std::string_view detail) {
  if (holds) return;
  std::cerr << "Expected that " << property << ".\n" << detail << "\n";
  std::abort();
}

const ScratchFolder& scratch() {
  static const ScratchFolder folder;
  return folder;
}

void expect_refusal(const Error& error, std::string_view subject) {
  const std::string_view message = error.what();
  const auto printable = [](char letter) { return letter >= ' ' && letter <= '~'; };
  expect(error.code() == ErrorCode::kInvalidArgument, "a refusal is for bad input", message);
  expect(message.size() < 2500 && message.ends_with('.') && std::ranges::all_of(message, printable),
         "a refusal is a short, printable sentence", message);
  expect(message.find(subject) != std::string_view::npos, "a refusal names its file", message);
}

}  // namespace twinfuse::test

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  twinfuse::test::fuzz({data, data + size});
  return 0;
}

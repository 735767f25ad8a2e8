// What the fuzzers share. Each defines fuzz(), and harness.cpp gives it to libFuzzer.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "io/scratch_folder.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse::test {

// An exception that leaves it is a finding.
void fuzz(const std::string& input);

// Ends the program with a finding unless `holds`.
void expect(bool holds, std::string_view property, std::string_view detail = {});

// The same folder for every input.
const ScratchFolder& scratch();

// Bad input, told in one short sentence of printable ASCII that has `subject` in it.
void expect_refusal(const Error& error, std::string_view subject);

// What `read` returns, or nothing if it refuses its input as it should.
template <class Read>
auto read_or_refusal(Read read, std::string_view subject = {}) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Error& error) {
    expect_refusal(error, subject);
    return std::nullopt;
  }
}

}  // namespace twinfuse::test

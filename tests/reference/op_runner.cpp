#include "reference/op_runner.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "reference/backend.hpp"

namespace twinfuse::reference {
namespace {

constexpr std::ptrdiff_t kGuardBytes = 64;
constexpr std::uint8_t kPoison = 0xff;

using Bytes = std::vector<std::uint8_t>;

// The port's memory, between two guards.
Bytes make_memory(const core::PortInfo& info, const Tensors& tensors) {
  Bytes memory(info.bytes() + 2 * kGuardBytes, kPoison);
  if (!info.reads()) return memory;
  const std::int64_t count = element_count(info.shape);
  core::require(tensors.contains(info.port) && std::ssize(tensors.at(info.port)) == count,
                "The test must give ", count, " values for ", core::name(info.port), ".");
  const Values& values = tensors.at(info.port);
  for (std::int64_t i = 0; i < count; ++i) core::store(&memory[kGuardBytes], info.dtype, i, values[i]);
  return memory;
}

bool guards_are_intact(const Bytes& memory) {
  return std::count(memory.begin(), memory.begin() + kGuardBytes, kPoison) == kGuardBytes &&
         std::count(memory.end() - kGuardBytes, memory.end(), kPoison) == kGuardBytes;
}

std::uint64_t random_bits(std::uint64_t seed, std::int64_t i) { return core::mix(core::mix(seed) + i); }

}  // namespace

Tensors run(const core::Op& op, Tensors tensors, Engine engine) {
  std::map<core::Port, Bytes> memory;
  core::Args args;
  for (const core::PortInfo& info : core::ports(op)) {
    memory[info.port] = make_memory(info, tensors);
    args[info.port] = &memory[info.port][kGuardBytes];
  }
  const auto before = memory;
  const auto backend = engine == Engine::kOracle ? make_oracle() : make_backend();
  backend->offer(op, true).candidates.at(0).build().plan->run(args, nullptr, nullptr);
  for (const core::PortInfo& info : core::ports(op)) {
    const Bytes& after = memory[info.port];
    EXPECT_TRUE(info.writes() ? guards_are_intact(after) : after == before.at(info.port))
        << "a stray write at " << core::name(info.port) << " in " << core::describe(op);
    if (!info.writes()) continue;
    Values& values = tensors[info.port];
    values.resize(element_count(info.shape));
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = core::load(args[info.port], info.dtype, i);
  }
  return tensors;
}

Values noise(std::int64_t count, std::uint64_t seed) {
  Values values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = core::bell(random_bits(seed, i));
  return values;
}

Values small_integers(std::int64_t count, std::uint64_t seed) {
  Values values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<double>(random_bits(seed, i) % 5) - 2;
  return values;
}

Tensors make_inputs(const core::Op& op, Values (*make)(std::int64_t, std::uint64_t)) {
  Tensors tensors;
  for (const core::PortInfo& info : core::ports(op)) {
    if (!info.reads()) continue;
    tensors[info.port] = make(element_count(info.shape), static_cast<std::uint64_t>(info.port));
  }
  return tensors;
}

}  // namespace twinfuse::reference

#include "runtime/roofline.hpp"

#include <algorithm>
#include <cmath>

#include "base/text.hpp"

namespace twinfuse::layers {
namespace {

Buffer zeros(core::Device& device, std::size_t bytes) {
  Buffer buffer = device.allocate(bytes);
  if (bytes > 0) device.fill(buffer.data(), 0, bytes, nullptr);
  device.synchronize(nullptr);
  return buffer;
}

// Infinite if the candidate refuses, when it is built or when it runs.
double microseconds_of(const core::Candidate& candidate, const core::Args& args, core::Device& device) {
  try {
    const std::shared_ptr<const core::Plan> plan = candidate.build().plan;
    if (!plan) return HUGE_VAL;
    const Buffer workspace = device.allocate(plan->workspace_bytes());
    const auto work = [&](Stream stream, const std::function<void()>& mark) {
      mark();
      plan->run(args, workspace.data(), stream);
      mark();
    };
    return device.time_parts(work).front();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDevice) throw;
    return HUGE_VAL;
  }
}

}  // namespace

double measure_bandwidth(core::Device& device) {
  const std::size_t bytes = std::size_t{device.is_gpu() ? 512U : 128U} << 20;
  const Buffer from = zeros(device, bytes), to = zeros(device, bytes);
  return 2e6 * static_cast<double>(bytes) / device.time_copy(to.data(), from.data(), bytes);
}

double measure_matrix_rate(const compat::Platform& platform, DType dtype, bool tf32) {
  core::Device& device = *platform.device;
  const std::int64_t channels = device.is_gpu() ? 4096 : 256;
  const core::Op op{core::OpKind::kConvForward,
                    {.n = 4, .h = channels / 64, .w = 64, .c = channels, .k = channels},
                    dtype,
                    tf32};
  core::Args args;
  std::vector<Buffer> tensors;
  for (const core::PortInfo& info : core::ports(op))
    args[info.port] = tensors.emplace_back(zeros(device, info.bytes())).data();

  // Where the first backend has a plan, as it does with cuBLASLt, the others have nothing to add.
  for (const auto& backend : platform.backends) {
    double best = HUGE_VAL;
    for (const core::Candidate& candidate : backend->offer(op, false).candidates) {
      if (candidate.compiles || candidate.tier == core::Tier::kLastResort) continue;
      best = std::min(best, microseconds_of(candidate, args, device));
    }
    if (best < HUGE_VAL) return 1e6 * core::flops(op) / best;
  }
  core::fail(ErrorCode::kUnsupported,
             "No backend runs the matrix product that the roofline is measured with, ", core::describe(op),
             ".");
}

}  // namespace twinfuse::layers

#include "passes/exchange.hpp"

#include "compat/platform.hpp"
#include "ops/exchange_half.hpp"

namespace twinfuse::layers {
namespace {

core::Built exchange_alone(const core::Op& op, const std::shared_ptr<core::Device>& device) {
  return core::make_plan(core::exchanged_values(op) * sizeof(double),
                         [op, device](const core::Args& args, void* workspace, Stream stream) {
                           run_exchange(op, args, workspace, {}, *device, stream);
                         });
}

core::Built clear_outputs(const core::Op& op, const std::shared_ptr<core::Device>& device) {
  return core::make_plan(0, [ports = core::ports(op), device](const core::Args& args, void*, Stream stream) {
    for (const core::PortInfo& info : ports) {
      if (info.access == core::Access::kWrite && info.bytes() > 0)
        device->fill(args[info.port], 0, info.bytes(), stream);
    }
  });
}

}  // namespace

compat::ChoicePtr built_in_choice(const core::Op& op, const std::shared_ptr<core::Device>& device) {
  const core::Built built = op.is_exchange() ? exchange_alone(op, device) : clear_outputs(op, device);
  const compat::Kernel kernel{op, built.plan, device->is_gpu() ? std::string(compat::kHelper) : "reference",
                              op.is_exchange() ? "all-reduce" : "empty batch"};
  return std::make_shared<const compat::Choice>(
      compat::Choice{op, std::make_shared<const compat::Kernel>(kernel)});
}

void run_exchange(const core::Op& op, const core::Args& args, void* workspace, const AllReduce& all_reduce,
                  core::Device& device, Stream stream, const core::RangeGuard& guard) {
  auto* const values = static_cast<double*>(workspace);
  device.apply({.op = op, .args = args, .values = values, .summed = false}, stream);
  if (all_reduce) all_reduce(values, core::exchanged_values(op), stream);
  device.apply({.op = op, .args = args, .values = values, .summed = true, .guard = guard}, stream);
}

}  // namespace twinfuse::layers

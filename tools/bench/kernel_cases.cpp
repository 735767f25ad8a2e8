#include "kernel_cases.hpp"

#include "base/text.hpp"
#include "network/validated.hpp"

namespace bench {

using namespace twinfuse;
using core::Geometry;
using core::OpKind;

namespace {

std::string shape_name(const Geometry& g) {
  return core::text(g.h, "px ", g.c, ">", g.k, " ", g.r, "x", g.s, "/", g.stride_h, " g", g.groups);
}

}  // namespace

std::vector<KernelCase> kernel_cases(std::int64_t batch, DType dtype, Activation activation) {
  const auto pointwise = [&](int side, int c, int k) { return Geometry{batch, side, side, c, k}; };
  const auto grouped = [&](int side, int c, int in_group, int stride) {
    return Geometry{batch, side, side, c, c, 3, 3, stride, stride, 1, 1, 1, 1, 1, 1, c / in_group};
  };
  core::ActivationStage stage = core::valid_activation(activation, kDefaultSlope);
  const core::Prologue norm = core::norm_prologue(stage);
  stage.gate = core::Gate::kRecompute;
  const core::Epilogue statistics{.moments = core::Moments::kCentred},
      sums{.activation = stage, .bn_sums = true};

  std::vector<KernelCase> cases;
  for (const Geometry& g :
       {pointwise(56, 64, 64), pointwise(56, 64, 256), pointwise(56, 256, 64), pointwise(56, 256, 128),
        pointwise(56, 24, 144), pointwise(28, 128, 512), pointwise(28, 512, 128), grouped(56, 128, 4, 1),
        grouped(28, 256, 8, 1), grouped(14, 512, 16, 1), grouped(56, 144, 1, 1), grouped(112, 16, 16, 1),
        grouped(56, 32, 32, 1), grouped(56, 256, 8, 2), grouped(112, 96, 1, 2)}) {
    const auto add = [&](const char* name, OpKind kind, const core::Prologue& before,
                         const core::Epilogue& after) {
      cases.push_back({core::text(shape_name(g), " ", name),
                       {.kind = kind, .shape = g, .dtype = dtype, .prologue = before, .epilogue = after}});
    };
    add("conv+stats", OpKind::kConvForward, {}, statistics);
    add("prologue+conv+stats", OpKind::kConvForward, norm, statistics);
    add("data_grad", OpKind::kDataGrad, {}, {});
    add("data_grad+sums", OpKind::kDataGrad, {}, sums);
    add("weight_grad", OpKind::kWeightGrad, {}, {});
    add("prologue+weight_grad", OpKind::kWeightGrad, norm, {});
  }
  for (const Geometry& g : {pointwise(56, 64, 64), pointwise(28, 128, 128)})
    cases.push_back(
        {shape_name(g) + " gram", {.kind = OpKind::kProducts, .shape = g, .dtype = dtype, .gram = true}});
  return cases;
}

}  // namespace bench

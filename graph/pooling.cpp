// Max and average pooling, and bilinear upsampling: the resample operations.
#include <array>

#include "graph/ops.hpp"
#include "ops/options.hpp"

namespace twinfuse::graph {
namespace {

using Fractions = std::vector<cudnnFraction_t>;

struct ResampleWindow {
  cudnnResampleMode_t mode;
  cudnnPaddingMode_t padding;
  Fractions size, stride, before, after;
};

// cuDNN's one upsampling doubles both sides of an f32 image.
std::optional<ResampleWindow> window_of(const Op& op) {
  const auto both = [](std::int64_t h, std::int64_t w, std::int64_t parts = 1) {
    return Fractions{{h, parts}, {w, parts}};
  };
  const bool doubles = op.shape.p() == 2 * op.shape.h && op.shape.q() == 2 * op.shape.w;
  if (op.resampling == core::Resampling::kBilinear && op.kind == core::OpKind::kResample && doubles &&
      op.dtype == DType::kF32)
    return ResampleWindow{CUDNN_RESAMPLE_BILINEAR, CUDNN_EDGE_VAL_PAD, both(2, 2),
                          both(1, 1, 2),           both(1, 1, 2),      both(1, 1)};
  const std::optional<core::CudnnPooling> pool = core::cudnn_pooling(op);
  if (!pool) return std::nullopt;
  constexpr std::array kModes{CUDNN_RESAMPLE_MAXPOOL, CUDNN_RESAMPLE_AVGPOOL_INCLUDE_PADDING,
                              CUDNN_RESAMPLE_AVGPOOL_EXCLUDE_PADDING};
  const core::Geometry& g = pool->window;
  return ResampleWindow{kModes.at(static_cast<std::size_t>(pool->method)),
                        pool->method == core::CudnnPooling::Method::kMax ? CUDNN_NEG_INF_PAD : CUDNN_ZERO_PAD,
                        both(g.r, g.s),
                        both(g.stride_h, g.stride_w),
                        both(g.pad_top, g.pad_left),
                        both(g.pad_bottom, g.pad_right)};
}

}  // namespace

std::string pooling(Pattern& pattern, const Op& op) {
  const std::optional<ResampleWindow> window = window_of(op);
  if (!window) return core::kCudnnPoolingRule;
  const Descriptor resample = pattern.operation(CUDNN_BACKEND_RESAMPLE_DESCRIPTOR)
                                  .set(CUDNN_ATTR_RESAMPLE_MODE, window->mode)
                                  .set(CUDNN_ATTR_RESAMPLE_COMP_TYPE, CUDNN_DATA_FLOAT)
                                  .set(CUDNN_ATTR_RESAMPLE_NAN_PROPAGATION, CUDNN_PROPAGATE_NAN)
                                  .set(CUDNN_ATTR_RESAMPLE_PADDING_MODE, window->padding)
                                  .set(CUDNN_ATTR_RESAMPLE_SPATIAL_DIMS, std::int64_t{2})
                                  .set(CUDNN_ATTR_RESAMPLE_WINDOW_DIMS, window->size)
                                  .set(CUDNN_ATTR_RESAMPLE_STRIDES, window->stride)
                                  .set(CUDNN_ATTR_RESAMPLE_PRE_PADDINGS, window->before)
                                  .set(CUDNN_ATTR_RESAMPLE_POST_PADDINGS, window->after)
                                  .finalize();
  const auto port = [&](Port which) { return pattern.port(which).descriptor; };
  if (op.kind == core::OpKind::kResampleGrad || op.kind == core::OpKind::kAvgPoolGrad) {
    pattern.add("RESAMPLE_BWD", pattern.operation(CUDNN_BACKEND_OPERATION_RESAMPLE_BWD_DESCRIPTOR)
                                    .set(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_DESC, resample)
                                    .set(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_DYDESC, port(Port::kDy))
                                    .set(CUDNN_ATTR_OPERATION_RESAMPLE_BWD_DXDESC, port(Port::kDx)));
  } else {
    pattern.add("RESAMPLE_FWD", pattern.operation(CUDNN_BACKEND_OPERATION_RESAMPLE_FWD_DESCRIPTOR)
                                    .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_DESC, resample)
                                    .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_XDESC, port(Port::kX))
                                    .set(CUDNN_ATTR_OPERATION_RESAMPLE_FWD_YDESC, port(Port::kY)));
  }
  return {};
}

}  // namespace twinfuse::graph

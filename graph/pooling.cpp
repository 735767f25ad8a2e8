// Max and average pooling: the resample operations. Their bilinear mode gives other values than PyTorch's.
#include <array>

#include "graph/ops.hpp"
#include "ops/options.hpp"

namespace twinfuse::graph {
namespace {

using Fractions = std::vector<cudnnFraction_t>;

Fractions both(std::int64_t h, std::int64_t w) { return {{h, 1}, {w, 1}}; }

}  // namespace

std::string pooling(Pattern& pattern, const Op& op) {
  const std::optional<core::CudnnPooling> pool = core::cudnn_pooling(op);
  if (!pool) return core::kCudnnPoolingRule;
  constexpr std::array kModes{CUDNN_RESAMPLE_MAXPOOL, CUDNN_RESAMPLE_AVGPOOL_INCLUDE_PADDING,
                              CUDNN_RESAMPLE_AVGPOOL_EXCLUDE_PADDING};
  const core::Geometry& g = pool->window;
  const cudnnPaddingMode_t padding =
      pool->method == core::CudnnPooling::Method::kMax ? CUDNN_NEG_INF_PAD : CUDNN_ZERO_PAD;
  const Descriptor resample =
      pattern.operation(CUDNN_BACKEND_RESAMPLE_DESCRIPTOR)
          .set(CUDNN_ATTR_RESAMPLE_MODE, kModes.at(static_cast<std::size_t>(pool->method)))
          .set(CUDNN_ATTR_RESAMPLE_COMP_TYPE, CUDNN_DATA_FLOAT)
          .set(CUDNN_ATTR_RESAMPLE_NAN_PROPAGATION, CUDNN_PROPAGATE_NAN)
          .set(CUDNN_ATTR_RESAMPLE_PADDING_MODE, padding)
          .set(CUDNN_ATTR_RESAMPLE_SPATIAL_DIMS, std::int64_t{2})
          .set(CUDNN_ATTR_RESAMPLE_WINDOW_DIMS, both(g.r, g.s))
          .set(CUDNN_ATTR_RESAMPLE_STRIDES, both(g.stride_h, g.stride_w))
          .set(CUDNN_ATTR_RESAMPLE_PRE_PADDINGS, both(g.pad_top, g.pad_left))
          .set(CUDNN_ATTR_RESAMPLE_POST_PADDINGS, both(g.pad_bottom, g.pad_right))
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

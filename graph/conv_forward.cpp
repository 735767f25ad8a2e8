// [scale, bias, ReLU] + convolution [+ statistics]: pointwise ops, a convolution and GEN_STATS.
#include "graph/ops.hpp"

namespace twinfuse::graph {

std::string conv_forward(Pattern& pattern, const Op& op) {
  if (op.moments() == core::Moments::kCentred) return "cuDNN gives raw sums, not centred ones";

  // One engine takes a scalar factor after the convolution for a vector on the device, and faults reading it.
  if (op.epilogue.alpha != 1 || op.epilogue.residual_alpha != 1)
    return "a convolution's engines cannot be trusted with scalar factors: alpha1 and alpha2 must be 1 to "
           "fuse";

  if (op.epilogue.factor != core::Factor::kNone || op.activation().kinks().count > (op.has_relu() ? 1 : 0))
    return "a convolution's engines cannot be trusted with the scalars and broadcasts that these stages need";
  const bool followed = op.epilogue.changes_values();
  const Tensor x = pattern.convolution_input();
  const Tensor y = followed ? pattern.intermediate({op.shape.n, op.shape.k, op.shape.p(), op.shape.q()})
                            : pattern.port(Port::kY);
  pattern.add("CONV", pattern.operation(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
                          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, pattern.convolution())
                          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, x.descriptor)
                          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, pattern.port(Port::kW).descriptor)
                          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, y.descriptor)
                          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 1.0F)
                          .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 0.0F));

  if (followed) epilogue(pattern, op, y);

  // The engine that has the prologue exists only with statistics, so unwanted ones go to scratch.
  const bool wanted = op.moments() == core::Moments::kRaw;
  if (!wanted && !op.prologue.affine) return {};
  const auto sum = [&](Port port) {
    return (wanted ? pattern.port(port) : pattern.scratch({1, op.shape.k, 1, 1}, DType::kF32)).descriptor;
  };
  pattern.add("GEN_STATS", pattern.operation(CUDNN_BACKEND_OPERATION_GEN_STATS_DESCRIPTOR)
                               .set(CUDNN_ATTR_OPERATION_GENSTATS_MODE, CUDNN_GENSTATS_SUM_SQSUM)
                               .set(CUDNN_ATTR_OPERATION_GENSTATS_MATH_PREC, CUDNN_DATA_FLOAT)
                               .set(CUDNN_ATTR_OPERATION_GENSTATS_XDESC, y.descriptor)
                               .set(CUDNN_ATTR_OPERATION_GENSTATS_SUMDESC, sum(Port::kMoment1))
                               .set(CUDNN_ATTR_OPERATION_GENSTATS_SQSUMDESC, sum(Port::kMoment2)));
  return {};
}

}  // namespace twinfuse::graph

// Statistics to folded scale and bias: BN_FINALIZE_STATISTICS.
#include "graph/ops.hpp"

namespace twinfuse::graph {

std::string finalize(Pattern& pattern, const Op& op) {
  if (op.mode != Mode::kTrain) return "the graph API finalizes batch statistics only";
  if (op.moments() != core::Moments::kRaw) return "cuDNN takes raw sums, not centred ones";

  const auto port = [&](Port which) { return pattern.port(which).descriptor; };
  pattern.add("BN_FINALIZE",
              pattern.operation(CUDNN_BACKEND_OPERATION_BN_FINALIZE_STATISTICS_DESCRIPTOR)
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_STATS_MODE, CUDNN_BN_FINALIZE_STATISTICS_TRAINING)
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_MATH_PREC, CUDNN_DATA_FLOAT)
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_Y_SUM_DESC, port(Port::kMoment1))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_Y_SQ_SUM_DESC, port(Port::kMoment2))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_SCALE_DESC, port(Port::kGamma))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_BIAS_DESC, port(Port::kBeta))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_PREV_RUNNING_MEAN_DESC, port(Port::kRunningMean))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_PREV_RUNNING_VAR_DESC, port(Port::kRunningVar))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_UPDATED_RUNNING_MEAN_DESC, port(Port::kRunningMean))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_UPDATED_RUNNING_VAR_DESC, port(Port::kRunningVar))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_SAVED_MEAN_DESC, port(Port::kMean))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_SAVED_INV_STD_DESC, port(Port::kInvStd))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_EQ_SCALE_DESC, port(Port::kScale))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_EQ_BIAS_DESC, port(Port::kBias))
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_ACCUM_COUNT_DESC,
                       pattern.constant(op.shape.rows()).descriptor)
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_EPSILON_DESC,
                       pattern.constant(static_cast<float>(op.eps)).descriptor)
                  .set(CUDNN_ATTR_OPERATION_BN_FINALIZE_EXP_AVERATE_FACTOR_DESC,
                       pattern.constant(static_cast<float>(op.momentum)).descriptor));
  return {};
}

}  // namespace twinfuse::graph

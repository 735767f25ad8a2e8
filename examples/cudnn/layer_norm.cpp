// Layer norm in training, in inference and backward, on the graph API's backend descriptors.
#include "../plain.hpp"
#include "backend.hpp"

namespace {

using namespace example;

constexpr std::int64_t kRows = 256, kWidth = 128;
constexpr float kEps = 1e-5F;
// The norm runs over the dims in which the scale is not 1. The statistics have the remaining ones.
constexpr Dims kAll{kRows, kWidth, 1, 1}, kOneRow{1, kWidth, 1, 1}, kOnePerRow{kRows, 1, 1, 1};

struct Tensors {
  Array x = Array::make(kAll, CUDNN_DATA_HALF, random_values(kRows* kWidth, 1));
  Array dy = Array::make(kAll, CUDNN_DATA_HALF, random_values(kRows* kWidth, 2));
  Array scale = Array::make(kOneRow, CUDNN_DATA_FLOAT, random_values(kWidth, 3));
  Array bias = Array::make(kOneRow, CUDNN_DATA_FLOAT, random_values(kWidth, 4));
  Array mean = Array::make(kOnePerRow, CUDNN_DATA_FLOAT);
  Array inverse_variance = Array::make(kOnePerRow, CUDNN_DATA_FLOAT);  // In fact 1 / sqrt(variance + eps).
  Array dx = Array::make(kAll, CUDNN_DATA_HALF);
  Array dscale = Array::make(kOneRow, CUDNN_DATA_FLOAT);
  Array dbias = Array::make(kOneRow, CUDNN_DATA_FLOAT);
};

// Training needs `statistics`, even if no backward pass follows. Inference has none.
Values forward(cudnnHandle_t handle, const Tensors& t, cudnnBackendNormFwdPhase_t phase, bool statistics) {
  const Array y = Array::make(kAll, CUDNN_DATA_HALF);
  alignas(16) float eps = kEps;
  Graph graph;
  Descriptor norm(CUDNN_BACKEND_OPERATION_NORM_FORWARD_DESCRIPTOR, "forward norm");
  norm.set(CUDNN_ATTR_OPERATION_NORM_FWD_MODE, CUDNN_TYPE_NORM_MODE, CUDNN_LAYER_NORM)
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_PHASE, CUDNN_TYPE_NORM_FWD_PHASE, phase)
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_XDESC, graph.tensor(t.x))
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_SCALE_DESC, graph.tensor(t.scale))
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_BIAS_DESC, graph.tensor(t.bias))
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_EPSILON_DESC, graph.scalar(&eps))
      .set(CUDNN_ATTR_OPERATION_NORM_FWD_YDESC, graph.tensor(y));
  if (statistics) {
    norm.set(CUDNN_ATTR_OPERATION_NORM_FWD_MEAN_DESC, graph.tensor(t.mean))
        .set(CUDNN_ATTR_OPERATION_NORM_FWD_INV_VARIANCE_DESC, graph.tensor(t.inverse_variance));
  }
  graph.add(norm);
  graph.run(handle);
  return y.values();
}

void backward(cudnnHandle_t handle, const Tensors& t) {
  Graph graph;
  graph.add(Descriptor(CUDNN_BACKEND_OPERATION_NORM_BACKWARD_DESCRIPTOR, "backward norm")
                .set(CUDNN_ATTR_OPERATION_NORM_BWD_MODE, CUDNN_TYPE_NORM_MODE, CUDNN_LAYER_NORM)
                .set(CUDNN_ATTR_OPERATION_NORM_BWD_XDESC, graph.tensor(t.x))
                .set(CUDNN_ATTR_OPERATION_NORM_BWD_MEAN_DESC, graph.tensor(t.mean))
                .set(CUDNN_ATTR_OPERATION_NORM_BWD_INV_VARIANCE_DESC, graph.tensor(t.inverse_variance))
                .set(CUDNN_ATTR_OPERATION_NORM_BWD_DYDESC, graph.tensor(t.dy))
                .set(CUDNN_ATTR_OPERATION_NORM_BWD_SCALE_DESC, graph.tensor(t.scale))
                .set(CUDNN_ATTR_OPERATION_NORM_BWD_DXDESC, graph.tensor(t.dx))
                .set(CUDNN_ATTR_OPERATION_NORM_BWD_DSCALE_DESC, graph.tensor(t.dscale))
                .set(CUDNN_ATTR_OPERATION_NORM_BWD_DBIAS_DESC, graph.tensor(t.dbias)));
  graph.run(handle);
}

bool run(cudnnHandle_t handle) {
  const Tensors t;
  const LayerNormResults plain =
      plain_layer_norm(t.x.values(), t.scale.values(), t.bias.values(), t.dy.values(), kEps);

  bool right =
      agrees("y in training", forward(handle, t, CUDNN_NORM_FWD_TRAINING, true), plain.y, kHalfTolerance);
  right &= agrees("mean", t.mean.values(), plain.mean, kFloatTolerance);
  right &= agrees("inverse variance", t.inverse_variance.values(), plain.inverse_deviation, kFloatTolerance);

  backward(handle, t);
  right &= agrees("dx", t.dx.values(), plain.dx, kHalfTolerance);
  right &= agrees("dscale", t.dscale.values(), plain.dweight, kHalfTolerance);
  right &= agrees("dbias", t.dbias.values(), plain.dbias, kHalfTolerance);

  right &=
      agrees("y in inference", forward(handle, t, CUDNN_NORM_FWD_INFERENCE, false), plain.y, kHalfTolerance);
  show("training but no mean and inverse variance",
       [&] { forward(handle, t, CUDNN_NORM_FWD_TRAINING, false); });
  return right;
}

}  // namespace

int main() { return run_on_gpu(run, /*oldest=*/8); }

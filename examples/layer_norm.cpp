// Layer norm in training and in inference. The mean and inverse variance are the layer's own business.
#include "plain.hpp"
#include "tensors.hpp"

namespace {

using namespace example;
using twinfuse::DType;

bool run() {
  constexpr std::int64_t kRows = 256, kWidth = 128;
  constexpr double kEps = 1e-5;
  const twinfuse::Context context;
  twinfuse::Module norm(context, twinfuse::LayerNorm({.channels = kWidth, .eps = kEps}));
  const Values weight = random_values(kWidth, 1), bias = random_values(kWidth, 2);
  write(context, norm.parameters()[0], weight);
  write(context, norm.parameters()[1], bias);

  const Values x = random_values(kRows * kWidth, 3), dy = random_values(kRows * kWidth, 4);
  const Tensor x_tensor = make_tensor(context, {kRows, kWidth}, DType::kF16, x);
  const Tensor dy_tensor = make_tensor(context, {kRows, kWidth}, DType::kF16, dy);
  const Values y = read(context, norm.forward(x_tensor));
  const Values dx = read(context, norm.backward(dy_tensor));
  std::cout << norm.plan().report() << '\n';

  const LayerNormResults plain = plain_layer_norm(x, weight, bias, dy, kEps);
  bool right = agrees("y", y, plain.y, kHalfTolerance);
  right &= agrees("dx", dx, plain.dx, kHalfTolerance);
  right &= agrees("weight gradient", read(context, norm.gradients()[0]), plain.dweight, kHalfTolerance);
  right &= agrees("bias gradient", read(context, norm.gradients()[1]), plain.dbias, kHalfTolerance);

  norm.set_mode(twinfuse::Mode::kEval);
  right &= agrees("y in inference", read(context, norm.forward(x_tensor)), plain.y, kHalfTolerance);
  return right;
}

}  // namespace

int main() {
  return exit_status([] { return run() ? 0 : 1; });
}

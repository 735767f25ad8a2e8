// A product, a sum, a copy or an activation, and their gradients, as classic calls. Each call rounds its
// result.
#include "base/text.hpp"
#include "legacy/descriptors.hpp"

namespace twinfuse::legacy {
namespace {

constexpr float kOne = 1, kZero = 0;

using Run = std::function<void(cudnnHandle_t, const core::Args&)>;

core::Offer classic(const CudnnPtr& cudnn, std::string name, const Run& run) {
  const auto leased = [cudnn, run](const core::Args& args, void* /*workspace*/, Stream stream) {
    run(gpu::Cudnn::Lease(*cudnn, stream), args);
  };
  return {{core::ready_candidate(std::move(name), 0, leased, core::Tier::kUnfused)}};
}

core::Offer lacks(const Op& op) {
  return core::refuse(
      core::text("the classic calls have no ", core::name(op.activation().function), " for this"));
}

// to = from * factor, or alpha * from + residual_alpha * z.
Run combine(const CudnnPtr& cudnn, const Op& op, Port from, Port to) {
  const core::Geometry& g = op.shape;
  const core::Factor factor = op.factor();
  const bool multiplies = factor != core::Factor::kNone;
  const TensorDescriptor all = activations(*cudnn, g, op.dtype);
  const TensorDescriptor other =
      multiplies && factor != core::Factor::kElement
          ? activations(*cudnn, {.n = g.n, .c = factor == core::Factor::kImage ? 1 : g.c}, op.dtype)
          : all;
  const auto math = create(cudnn->CreateOpTensorDescriptor, cudnn->DestroyOpTensorDescriptor);
  cudnn->SetOpTensorDescriptor(math.get(), multiplies ? CUDNN_OP_TENSOR_MUL : CUDNN_OP_TENSOR_ADD,
                               CUDNN_DATA_FLOAT, CUDNN_PROPAGATE_NAN);
  return [=](cudnnHandle_t handle, const core::Args& args) {
    const auto alpha1 = static_cast<float>(op.epilogue.alpha),
               alpha2 = static_cast<float>(op.epilogue.residual_alpha);
    cudnn->OpTensor(handle, math.get(), &alpha1, all.get(), args[from], &alpha2, other.get(),
                    args[multiplies ? Port::kFactor : Port::kZ], &kZero, all.get(), args[to]);
  };
}

core::Offer transform(const CudnnPtr& cudnn, const Op& op, const TensorDescriptor& x,
                      const TensorDescriptor& y) {
  return classic(cudnn, "cudnnTransformTensor", [=](cudnnHandle_t handle, const core::Args& args) {
    const auto alpha = static_cast<float>(op.epilogue.alpha);
    cudnn->TransformTensor(handle, &alpha, x.get(),
                           core::advance(args[Port::kX], op.slices.x.first * size_of(op.dtype)), &kZero,
                           y.get(), core::advance(args[Port::kY], op.slices.y.first * size_of(op.dtype)));
  });
}

}  // namespace

core::Offer copy(const CudnnPtr& cudnn, const Op& op) {
  const core::Epilogue& stages = op.epilogue;
  const bool multiplies = stages.factor != core::Factor::kNone,
             adds = stages.residual != core::Residual::kNone;
  if (stages.alpha == 0 || stages.residual_alpha == 0)
    return core::refuse("the classic calls take zero times a NaN for zero");
  if (stages == core::Epilogue{.alpha = stages.alpha})
    return transform(cudnn, op, sliced(*cudnn, op.shape, op.dtype, op.slices.x),
                     sliced(*cudnn, op.shape, op.dtype, op.slices.y));
  if (op.has_slices() || op.gate() != core::Gate::kNone || (multiplies && adds) ||
      stages.factor == core::Factor::kChannel || stages.residual == core::Residual::kScaled ||
      (stages.alpha != 1 && !multiplies && !adds))
    return core::refuse(
        "the classic calls take one product or one sum of dense tensors of one type, and save nothing");
  const auto function = activation(*cudnn, stages.activation.function);
  if (!function) return lacks(op);
  const Run first = multiplies || adds ? combine(cudnn, op, Port::kX, Port::kY) : Run{};
  if (!stages.activation.present()) return classic(cudnn, "cudnnOpTensor", first);
  const TensorDescriptor all = activations(*cudnn, op.shape, op.dtype);
  return classic(cudnn, first ? "cudnnOpTensor + cudnnActivationForward" : "cudnnActivationForward",
                 [=](cudnnHandle_t handle, const core::Args& args) {
                   if (first) first(handle, args);
                   cudnn->ActivationForward(handle, function.get(), &kOne, all.get(),
                                            args[first ? Port::kY : Port::kX], &kZero, all.get(),
                                            args[Port::kY]);
                 });
}

core::Offer activation_grad(const CudnnPtr& cudnn, const Op& op) {
  const bool multiplies = op.factor() != core::Factor::kNone;
  if (op.has_slices() || op.factor() == core::Factor::kChannel ||
      op.gate() != (multiplies ? core::Gate::kNone : core::Gate::kInput))
    return core::refuse(
        "the classic calls take one product of dense tensors of one type, or an activation's stored input");
  if (multiplies) return classic(cudnn, "cudnnOpTensor", combine(cudnn, op, Port::kDy, Port::kDx));
  // The call also takes the activation's output, and the sigmoid cannot do with the input in its place.
  // The clipped ReLU lets the gradient through above its ceiling.
  const Activation which = op.activation().function;
  const auto function = activation(*cudnn, which);
  if (!function || which == Activation::kSigmoid || which == Activation::kRelu6) return lacks(op);
  const TensorDescriptor all = activations(*cudnn, op.shape, op.dtype);
  return classic(cudnn, "cudnnActivationBackward", [=](cudnnHandle_t handle, const core::Args& args) {
    cudnn->ActivationBackward(handle, function.get(), &kOne, all.get(), args[Port::kU], all.get(),
                              args[Port::kDy], all.get(), args[Port::kU], &kZero, all.get(), args[Port::kDx]);
  });
}

// Each pixel is an image of its own, whose layout changes from NCHW to NHWC.
core::Offer shuffle(const CudnnPtr& cudnn, const Op& op) {
  const core::Geometry& g = op.shape;
  const auto x = create(cudnn->CreateTensorDescriptor, cudnn->DestroyTensorDescriptor);
  cudnn->SetTensor4dDescriptor(x.get(), CUDNN_TENSOR_NCHW, gpu::cudnn_type(op.dtype), narrow(g.rows()),
                               narrow(g.groups), 1, narrow(g.c / g.groups));
  return transform(cudnn, op, x,
                   activations(*cudnn, {.n = g.rows(), .w = g.c / g.groups, .c = g.groups}, op.dtype));
}

}  // namespace twinfuse::legacy

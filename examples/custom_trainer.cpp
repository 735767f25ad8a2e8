// A trainer that owns its stream, its memory, its loss and its optimizer, and takes one block from twinfuse.
// It replays the step as a CUDA graph, except when a check is due.
#include "plain.hpp"
#include "tensors.hpp"
#include "trainer_kernels.hpp"

namespace {

using namespace example;
using twinfuse::DType;
using twinfuse::TensorView;

constexpr twinfuse::InputShape kInput{.n = 8, .h = 8, .w = 8, .dtype = DType::kF16};
constexpr int kChannels = 32, kSteps = 12;
constexpr float kLearningRate = 0.01F / (kInput.n * kInput.h * kInput.w);
// As a relative norm of y: f16 drifts from f32 by far less than this, and one lost update moves it by more.
constexpr double kDrift = 1e-2;

void cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Stands for the trainer's own allocator.
class Arena {
 public:
  twinfuse::BufferView bytes(std::size_t count) {
    void* data = nullptr;
    cuda(cudaMalloc(&data, count));
    blocks_.emplace_back(data, cudaFree);
    return {data, count};
  }
  TensorView activation(const twinfuse::Shape& shape) {
    return {bytes(twinfuse::element_count(shape) * size_of(kInput.dtype)).data, kInput.dtype, shape};
  }
  TensorView parameter(const twinfuse::ParameterInfo& info) {
    return info.view(bytes(twinfuse::element_count(info.shape) * sizeof(float)).data);
  }

 private:
  std::vector<std::shared_ptr<void>> blocks_;
};

// Returns y of the last step.
Values train_on_gpu(const twinfuse::Context& context, const twinfuse::Layer& block, const Values& inputs,
                    const Values& targets) {
  const twinfuse::Plan plan = context.plan(block, kInput, {.input_gradient = false});
  Arena arena;
  const twinfuse::BufferView saved = arena.bytes(plan.saved_bytes()),
                             workspace = arena.bytes(plan.workspace_bytes());
  const TensorView x = arena.activation(plan.input_shape()), y = arena.activation(plan.output_shape());
  const TensorView target = arena.activation(y.shape), dy = arena.activation(y.shape);
  write(context, x, inputs);
  write(context, target, targets);
  std::vector<TensorView> parameters, gradients;
  for (const twinfuse::ParameterInfo& info : plan.parameters()) {
    parameters.push_back(arena.parameter(info));
    gradients.push_back(info.trainable() ? arena.parameter(info) : TensorView{});
    const std::vector<float> values = info.initial_values(/*seed=*/0);
    write(context, parameters.back(), {values.begin(), values.end()});
  }

  cudaStream_t stream = nullptr;
  cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const auto step = [&](bool check) {
    plan.forward({.x = x,
                  .y = y,
                  .parameters = parameters,
                  .saved = saved,
                  .workspace = workspace,
                  .stream = stream,
                  .check = check});
    cuda(loss_gradient(y, target, dy, stream));
    plan.backward({.x = x,
                   .y = y,
                   .dy = dy,
                   .parameters = parameters,
                   .gradients = gradients,
                   .saved = saved,
                   .workspace = workspace,
                   .stream = stream,
                   .check = check});
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (gradients[i].data != nullptr) cuda(descend(parameters[i], gradients[i], kLearningRate, stream));
    }
  };

  // An unchecked step neither allocates nor synchronizes, so it can be captured.
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  step(/*check=*/false);
  cuda(cudaStreamEndCapture(stream, &graph));
  cuda(cudaGraphInstantiate(&replay, graph, 0));

  for (int index = 0; index < kSteps; ++index) {
    if (context.check_due(index)) {
      step(/*check=*/true);  // Throws if an op disagrees with its run on another backend.
    } else {
      cuda(cudaGraphLaunch(replay, stream));
    }
  }
  cuda(cudaStreamSynchronize(stream));
  cuda(cudaGraphExecDestroy(replay));
  cuda(cudaGraphDestroy(graph));
  cuda(cudaStreamDestroy(stream));
  return read(context, y);
}

// The same steps from the same seed, in f32 on the reference backend.
Values train_on_cpu(const twinfuse::Layer& block, const Values& inputs, const Values& targets) {
  const twinfuse::Context cpu({.backend = twinfuse::BackendChoice::kReference});
  twinfuse::Module module(cpu, block, {.seed = 0, .input_gradient = false});
  const Tensor x = make_tensor(cpu, {kInput.n, kInput.h, kInput.w, kChannels}, DType::kF32, inputs);
  Values y;
  for (int index = 0; index < kSteps; ++index) {
    y = read(cpu, module.forward(x));
    module.backward(make_tensor(cpu, x.shape, DType::kF32, subtract(y, targets)));
    for (std::size_t i = 0; i < module.parameters().size(); ++i) {
      const TensorView &parameter = module.parameters()[i], &gradient = module.gradients()[i];
      if (gradient.data == nullptr) continue;
      write(cpu, parameter, add(read(cpu, parameter), multiply(read(cpu, gradient), {-kLearningRate})));
    }
  }
  return y;
}

int run() {
  const twinfuse::Context context({.check_every = 5});
  if (!context.on_gpu()) return without_gpu(context.device_description());
  const twinfuse::BasicBlock block({.in_channels = kChannels});
  const std::int64_t count = kInput.n * kInput.h * kInput.w * kChannels;
  const Values inputs = random_values(count, 1), targets = relu(random_values(count, 2));

  const Values y = train_on_gpu(context, block, inputs, targets);
  std::cout << context.check_summary();

  // By norm, since single values part ways wherever the two types round a ReLU's input to different sides.
  const auto norm = [](const Values& values) {
    return std::sqrt(channel_sums(multiply(values, values), 1)[0]);
  };
  const Values right = train_on_cpu(block, inputs, targets);
  const double drift = norm(subtract(y, right)) / norm(right);
  std::cout << "The last step's y is off the CPU's by " << drift << ", limit " << kDrift << '\n';
  return drift <= kDrift ? 0 : 1;
}

}  // namespace

int main() { return exit_status(run); }

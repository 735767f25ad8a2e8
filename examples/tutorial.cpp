// The program of docs/tutorial.md. Trains one block with the check on, on the GPU if there is one.
#include <iostream>
#include <random>
#include <string_view>
#include <twinfuse/twinfuse.hpp>
#include <vector>

namespace {

constexpr int kSteps = 30;
constexpr float kRate = 2, kTarget = 2;

std::vector<float> download(const twinfuse::Context& context, const twinfuse::TensorView& from) {
  std::vector<float> values(twinfuse::element_count(from.shape));
  context.copy(values.data(), from.data, values.size() * sizeof(float));
  return values;
}

void upload(const twinfuse::Context& context, const std::vector<float>& values,
            const twinfuse::TensorView& to) {
  context.copy(to.data, values.data(), values.size() * sizeof(float));
}

std::vector<float> noise(const twinfuse::Shape& shape) {
  std::vector<float> values(twinfuse::element_count(shape));
  std::minstd_rand random;
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

// Returns the mean squared distance of y from the target, halved, and writes its gradient to dy.
float compute_loss(const twinfuse::Context& context, const twinfuse::TensorView& y,
                   const twinfuse::TensorView& dy) {
  std::vector<float> values = download(context, y);
  float loss = 0;
  for (float& value : values) {
    const float error = value - kTarget;
    value = error / static_cast<float>(values.size());
    loss += value * error / 2;
  }
  upload(context, values, dy);
  return loss;
}

// One step of plain SGD.
void update(const twinfuse::Context& context, const std::vector<twinfuse::TensorView>& parameters,
            const std::vector<twinfuse::TensorView>& gradients) {
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (gradients[i].data == nullptr) continue;  // A running statistic.
    std::vector<float> values = download(context, parameters[i]);
    const std::vector<float> gradient = download(context, gradients[i]);
    for (std::size_t j = 0; j < values.size(); ++j) values[j] -= kRate * gradient[j];
    upload(context, values, parameters[i]);
  }
}

bool train(bool plant_fault) {
  twinfuse::ContextOptions options{.check_every = 10};
  if (plant_fault) options.fault = {.kind = twinfuse::PlantedFault::Kind::kBorderRow, .layer = "conv1"};
  const twinfuse::Context context(options);
  std::cout << context.device_description() << "\n";

  const twinfuse::BasicBlock block({.in_channels = 8});
  const twinfuse::Plan plan = context.plan(block, {.n = 4, .h = 6, .w = 6, .dtype = twinfuse::DType::kF32},
                                           {.input_gradient = false});

  std::vector<twinfuse::Buffer> memory;  // Owns what the views point to.
  const auto allocate = [&](const twinfuse::Shape& shape) {
    memory.push_back(context.allocate(twinfuse::element_count(shape) * sizeof(float)));
    return memory.back().data();
  };
  const twinfuse::TensorView x{allocate(plan.input_shape()), plan.dtype(), plan.input_shape()};
  const twinfuse::TensorView y{allocate(plan.output_shape()), plan.dtype(), plan.output_shape()};
  const twinfuse::TensorView dy{allocate(y.shape), y.dtype, y.shape};
  upload(context, noise(x.shape), x);

  std::vector<twinfuse::TensorView> parameters, gradients;
  for (const twinfuse::ParameterInfo& info : block.parameters()) {
    parameters.push_back(info.view(allocate(info.shape)));
    upload(context, info.initial_values(/*seed=*/0), parameters.back());
    gradients.push_back(info.trainable() ? info.view(allocate(info.shape)) : twinfuse::TensorView{});
  }

  const twinfuse::Buffer saved = context.allocate(plan.saved_bytes());
  const twinfuse::Buffer workspace = context.allocate(plan.workspace_bytes());

  const auto forward_and_backward = [&](bool check) {
    plan.forward(
        {.x = x, .y = y, .parameters = parameters, .saved = saved, .workspace = workspace, .check = check});
    const float loss = compute_loss(context, y, dy);
    plan.backward({.x = x,
                   .y = y,
                   .dy = dy,
                   .parameters = parameters,
                   .gradients = gradients,
                   .saved = saved,
                   .workspace = workspace,
                   .check = check});
    return loss;
  };

  std::vector<float> losses;
  for (int step = 0; step < kSteps; ++step) {
    const bool check = context.check_due(step);
    losses.push_back(forward_and_backward(check));
    update(context, parameters, gradients);
    if (step % 5 == 0)
      std::cout << "step " << step << ": loss " << losses.back() << (check ? ", checked\n" : "\n");
  }

  const twinfuse::CheckSummary summary = context.check_summary();
  std::cout << summary << "\n";
  return losses.back() < losses.front() / 2 && summary.comparisons > 0 && summary.mismatches == 0;
}

}  // namespace

int main(int argc, char** argv) {
  const bool plant_fault = argc == 2 && std::string_view(argv[1]) == "--plant-fault";
  if (argc > 1 && !plant_fault) {
    std::cerr << "Usage: " << argv[0] << " [--plant-fault]\n";
    return 2;
  }
  try {
    return train(plant_fault) ? 0 : 1;
  } catch (const twinfuse::Error& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}

// What the three networks' programs share: a few checked steps towards fixed targets, on the GPU if there is
// one.
//   example_NAME [BACKEND [DTYPE [BATCH [SIDE [STEPS]]]]]
//   example_NAME spec    prints the network's text
#pragma once

#include <functional>
#include <numeric>
#include <string>
#include <twinfuse/network.hpp>

#include "../tensors.hpp"

namespace example {

// Moves each parameter against its gradient, by a fixed share of a typical weight.
inline void descend(const twinfuse::Context& context, const twinfuse::Module& module) {
  constexpr double kStep = 1e-5;
  for (std::size_t i = 0; i < module.parameters().size(); ++i) {
    if (module.gradients()[i].data == nullptr) continue;
    Values values = read(context, module.parameters()[i]);
    const Values gradient = read(context, module.gradients()[i]);
    const double squares = std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 1e-30);
    const double rate = kStep / std::sqrt(squares / static_cast<double>(values.size()));
    for (std::size_t j = 0; j < values.size(); ++j) values[j] -= rate * gradient[j];
    write(context, module.parameters()[i], values);
  }
}

// Under legacy and graph, each convolution has to be compared with the other API.
inline bool compares_both_apis(const twinfuse::CheckSummary& summary) {
  return std::ranges::all_of(summary.pairs, [](const twinfuse::PairCount& pair) {
    return pair.convolutions == 0 || pair.other_backend == (pair.backend == "legacy" ? "graph" : "legacy");
  });
}

inline bool train(const twinfuse::Layer& network, twinfuse::BackendChoice backend,
                  const twinfuse::InputShape& shape, int steps) {
  const twinfuse::Context context({.backend = backend, .check_every = 1});
  std::cout << context.device_description() << "\n";
  twinfuse::Module module(context, network, {.input_gradient = false});

  // These networks' further inputs are all masks. A real trainer draws them anew in each step.
  const twinfuse::Plan plan = context.plan(network, shape, {.input_gradient = false});
  std::vector<Tensor> inputs{make_tensor(context, plan.input_shape(), shape.dtype,
                                         random_values(twinfuse::element_count(plan.input_shape()), 0))};
  for (const twinfuse::TensorInfo& info : plan.more_inputs()) {
    Values mask = random_values(twinfuse::element_count(info.shape), inputs.size());
    for (double& value : mask) value = value < -0.6 ? 0 : 1.25;
    inputs.push_back(make_tensor(context, info.shape, shape.dtype, mask));
  }

  Values losses;
  for (int step = 0; step < steps; ++step) {
    double& loss = losses.emplace_back();
    std::vector<Tensor> gradients;
    for (const twinfuse::TensorView& output : module.forward_all({inputs.begin(), inputs.end()})) {
      Values errors = read(context, output);
      const Values targets = random_values(std::ssize(errors), 1);
      for (std::size_t i = 0; i < errors.size(); ++i) {
        const double error = errors[i] - targets[i];
        loss += error * error / static_cast<double>(errors.size());
        errors[i] = error / std::sqrt(static_cast<double>(errors.size()));  // Scaled to suit f16.
      }
      gradients.push_back(make_tensor(context, output.shape, output.dtype, errors));
    }
    module.backward_all({gradients.begin(), gradients.end()});
    descend(context, module);
    std::cout << "step " << step << ": loss " << loss << std::endl;
  }

  const twinfuse::CheckSummary summary = context.check_summary();
  std::cout << summary << "\n";
  const bool one_api =
      backend == twinfuse::BackendChoice::kLegacy || backend == twinfuse::BackendChoice::kGraph;
  return losses.back() < losses.front() && summary.comparisons > 0 && summary.mismatches == 0 &&
         (!one_api || compares_both_apis(summary));
}

inline int run(const std::function<twinfuse::Layer()>& build, int argc, char** argv) {
  return exit_status([&] {
    const auto word = [&](int i, const char* otherwise) {
      return std::string(i < argc ? argv[i] : otherwise);
    };
    const std::int64_t side = std::stoi(word(4, "64"));
    const twinfuse::InputShape shape{std::stoi(word(3, "4")), side, side,
                                     twinfuse::parse_dtype(word(2, "f32"))};
    if (word(1, "") != "spec")
      return train(build(), twinfuse::parse_backend(word(1, "auto")), shape,
                   std::max(2, std::stoi(word(5, "2"))))
                 ? 0
                 : 1;
    std::cout << to_string(twinfuse::Spec{build(), shape}) << "\n";
    return 0;
  });
}

}  // namespace example

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "train_demo/device.hpp"
#include "train_demo/models.hpp"
#include "twinfuse/tensor_file.hpp"

namespace train {

// With PyTorch's names, shapes and layouts. A parameter's momentum has kMomentumPrefix before its name.
using Tensors = std::map<std::string, twinfuse::HostTensor>;
inline const std::string kMomentumPrefix = "optimizer.momentum.";

struct Initialization {
  std::uint64_t seed = 0;
  Model model = {};    // For its last_gamma.
  Tensors given = {};  // Of the right shapes. The rest is drawn from the seed.
};

struct WeightDecay {
  float rate = kWeightDecay;
  bool spares_norms_and_biases = false;
};

// A network's weights, gradients, momentum and running statistics. The optimizer sees them as flat arrays,
// and a plan as views in the types and layouts that it uses in place.
class Parameters {
 public:
  Parameters(const Device& device, const twinfuse::Layer& network, twinfuse::DType dtype,
             const Initialization& initialization, const WeightDecay& decay = {});

  const FlatParameters& flat() const { return flat_; }
  // Both in the order of the network's parameters(). Running statistics have default views as gradients.
  const std::vector<twinfuse::TensorView>& values() const { return values_; }
  const std::vector<twinfuse::TensorView>& gradients() const { return gradients_; }
  // All running statistics.
  twinfuse::BufferView statistics() const;

  // The master weights, running statistics and momentum, in f32.
  Tensors to_tensors(const Device& device) const;

 private:
  std::vector<twinfuse::ParameterInfo> infos_;
  std::vector<std::int64_t> offsets_;
  twinfuse::Buffer weights_;  // The f32 master weights, and after them the running statistics.
  twinfuse::Buffer velocities_;
  twinfuse::Buffer narrow_weights_;
  twinfuse::Buffer narrow_gradients_;
  twinfuse::Buffer wide_gradients_;
  twinfuse::Buffer spared_;
  FlatParameters flat_;
  std::vector<twinfuse::TensorView> values_;
  std::vector<twinfuse::TensorView> gradients_;
};

}  // namespace train

// SE-ResNet-50-D with drop path, under timm's names.
#include "train.hpp"

namespace {

using twinfuse::Activation;
using Value = twinfuse::Network::Value;

class SeResNet : public twinfuse::Network {
 public:
  explicit SeResNet(int classes) : Network(3) {
    Value value = relu(conv_bn("conv1.0", "conv1.1", x(), 32, 3, 2));
    value = relu(conv_bn("conv1.3", "conv1.4", value, 32, 3));
    value = relu(conv_bn("conv1.6", "bn1", value, 64, 3));
    value = max_pool(value, {.kernel = 3, .stride = 2, .padding = 1});
    for (int stage = 0; const int depth : {3, 4, 6, 3}) {
      for (int i = 0; i < depth; ++i) {
        const std::string path = "layer" + std::to_string(stage + 1) + "." + std::to_string(i) + ".";
        value = block(path, value, 64 << stage, stage > 0 && i == 0 ? 2 : 1);
      }
      ++stage;
    }
    linear("fc", global_avg_pool(value), classes);
  }

 private:
  Value relu(Value value) { return activation(value, Activation::kRelu); }

  Value conv_bn(const std::string& first, const std::string& second, Value value, int out, int kernel,
                int stride = 1) {
    return batch_norm(second, conv(first, value, {out, kernel, stride, kernel / 2}));
  }

  Value block(const std::string& path, Value shortcut, int width, int stride) {
    const int out = 4 * width;
    Value value = relu(conv_bn(path + "conv1", path + "bn1", shortcut, width, 1));
    value = relu(conv_bn(path + "conv2", path + "bn2", value, width, 3, stride));
    value = conv_bn(path + "conv3", path + "bn3", value, out, 1);
    Value gate = conv(path + "se.fc1", global_avg_pool(value), {.out_channels = out / 16, .bias = true});
    gate = conv(path + "se.fc2", relu(gate), {.out_channels = out, .bias = true});
    // The caller draws this: for each image 0, or 1 / (1 - rate). It costs nothing as part of the gate.
    const Value kept = input(path + "drop_path", {.channels = 1, .size = 1, .gradient = false});
    gate = multiply(activation(gate, Activation::kSigmoid), kept);
    if (stride > 1) shortcut = avg_pool(shortcut, {.ceil_mode = true, .count_include_pad = false});
    if (channels(shortcut) != out)
      shortcut = conv_bn(path + "downsample.1", path + "downsample.2", shortcut, out, 1);
    return relu(add(multiply(value, gate), shortcut));
  }
};

}  // namespace

int main(int argc, char** argv) {
  return example::run([] { return SeResNet(10); }, argc, argv);
}

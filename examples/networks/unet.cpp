// A U-Net with four levels, and a second output from half way up for deep supervision.
#include "train.hpp"

namespace {

using Value = twinfuse::Network::Value;

class UNet : public twinfuse::Network {
 public:
  UNet(int width, int classes) : Network(3) {
    std::vector<Value> skips;
    Value value = x();
    for (int level = 0; level < 4; ++level) {
      skips.push_back(twice("down" + std::to_string(level), value, width << level));
      value = max_pool(skips.back(), {.kernel = 2});
    }
    value = twice("bottom", value, width << 4);
    Value coarse;
    for (int level = 3; level >= 0; --level) {
      const std::string path = "up" + std::to_string(level);
      // Either way of going up will do. The first also fits sizes that do not halve evenly.
      if (level > 0) {
        value = upsample(value, {.like = skips[level], .mode = twinfuse::Interpolation::kBilinear});
      } else {
        value = conv_transpose(path + ".up", value,
                               {.out_channels = width, .kernel = 2, .stride = 2, .bias = true});
      }
      value = twice(path, concat({skips[level], value}), width << level);
      if (level == 2) coarse = conv("coarse_head", value, {.out_channels = classes, .bias = true});
    }
    output(conv("head", value, {.out_channels = classes, .bias = true}));
    output(coarse, "coarse");
  }

 private:
  Value twice(const std::string& path, Value value, int out) {
    for (const char* number : {"1", "2"}) {
      value = conv(path + ".conv" + number, value, {.out_channels = out, .kernel = 3, .padding = 1});
      value = activation(batch_norm(path + ".bn" + number, value), twinfuse::Activation::kRelu);
    }
    return value;
  }
};

}  // namespace

int main(int argc, char** argv) {
  return example::run([] { return UNet(16, 4); }, argc, argv);
}

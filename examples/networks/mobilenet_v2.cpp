// MobileNetV2, under torchvision's names.
#include "train.hpp"

namespace {

using Value = twinfuse::Network::Value;

class MobileNetV2 : public twinfuse::Network {
 public:
  explicit MobileNetV2(int classes) : Network(3) {
    struct Stage {
      int expansion, channels, blocks, stride;
    };
    Value value = unit("features.0", x(), {.out_channels = 32, .kernel = 3, .stride = 2, .padding = 1});
    int index = 0;
    for (const Stage stage : {Stage{1, 16, 1, 1},
                              {6, 24, 2, 2},
                              {6, 32, 3, 2},
                              {6, 64, 4, 2},
                              {6, 96, 3, 1},
                              {6, 160, 3, 2},
                              {6, 320, 1, 1}}) {
      for (int i = 0; i < stage.blocks; ++i) {
        const std::string path = "features." + std::to_string(++index) + ".conv.";
        value = block(path, value, stage.expansion, stage.channels, i == 0 ? stage.stride : 1);
      }
    }
    value = global_avg_pool(unit("features.18", value, {.out_channels = 1280}));
    // The caller draws this: for each element 0, or 1 / (1 - rate).
    value = multiply(value, input("dropout", {.like = value, .gradient = false}));
    linear("classifier.1", value, classes);
  }

 private:
  Value unit(const std::string& path, Value value, const twinfuse::ConvOptions& options) {
    return activation(batch_norm(path + ".1", conv(path + ".0", value, options)),
                      twinfuse::Activation::kRelu6);
  }

  Value block(const std::string& path, Value shortcut, int expansion, int out, int stride) {
    int index = 0;
    const auto next = [&] { return path + std::to_string(index++); };
    const std::int64_t width = expansion * channels(shortcut);
    Value value = expansion > 1 ? unit(next(), shortcut, {.out_channels = width}) : shortcut;
    value = unit(next(), value,
                 {.out_channels = width, .kernel = 3, .stride = stride, .padding = 1, .groups = width});
    value = conv(next(), value, {.out_channels = out});
    value = batch_norm(next(), value);
    return stride == 1 && channels(shortcut) == out ? add(value, shortcut) : value;
  }
};

}  // namespace

int main(int argc, char** argv) {
  return example::run([] { return MobileNetV2(10); }, argc, argv);
}

#include "support/random_network.hpp"

#include <algorithm>
#include <random>

#include "base/text.hpp"
#include "network/shapes.hpp"
#include "twinfuse/network.hpp"

namespace twinfuse::test {
namespace {

constexpr int kImages = 3, kSide = 4;

// The shapes are few, so that cuDNN compiles few kernels for many networks.
class RandomNetwork {
 public:
  using Value = Network::Value;

  explicit RandomNetwork(std::uint64_t seed)
      : random_(seed), channels_(seed % 4 == 3 ? 3 : 8), net_(channels_) {}

  Network build(int most_steps) {
    std::vector<Value> ends;
    for (int steps = 1 + below(most_steps); steps > 0; --steps) {
      const Value from = one_in(4) ? any() : values_.back();
      values_.push_back(one_in(2) ? primitive(from) : pattern(from));
      ends.push_back(values_.back());
    }
    std::erase_if(ends, [&](Value value) { return is_read(value) && !one_in(8); });
    std::ranges::reverse(ends);
    for (std::size_t i = 0; i < ends.size(); ++i) net_.output(ends[i], i == 0 ? "" : core::text("out", i));
    return net_;
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }
  bool one_in(int count) { return below(count) == 0; }
  std::string name() const { return core::text("n", net_.network().last() + 1); }
  Value any() { return values_[below(static_cast<int>(values_.size()))]; }

  bool is_read(Value value) const {
    return std::ranges::any_of(net_.network().nodes(), [&](const core::Node& node) {
      return std::ranges::count(node.inputs, value.node) > 0;
    });
  }

  Shape shape(Value value) const {
    return core::shapes(net_.network(), {kImages, kSide, kSide, channels_})[value.node];
  }

  // An earlier value of the same shape, or else a new input.
  Value like(Value x) {
    const Value other = any();
    return shape(other) == shape(x) && !one_in(8) ? other : net_.input(name(), {.like = x});
  }

  Value conv(Value x, std::int64_t out = 0) {
    const int kernel = one_in(3) ? 3 : 1;
    const bool bias = one_in(3), depthwise = out == 0 && kernel == 3 && one_in(3);
    return net_.conv(name(), x,
                     {.out_channels = out > 0 ? out : net_.channels(x),
                      .kernel = kernel,
                      .padding = kernel / 2,
                      .groups = depthwise ? net_.channels(x) : 1,
                      .bias = bias,
                      .alpha = bias && one_in(4) ? -0.5 : 1});
  }

  Value norm(Value x) {
    return net_.batch_norm(name(), x,
                           {{.mode = one_in(5) ? Mode::kFrozen : Mode::kTrain}, !one_in(8), !one_in(8)});
  }

  Value relu(Value x) { return net_.activation(x, Activation::kRelu); }

  Value activation(Value x) {
    const auto function = static_cast<Activation>(one_in(3) ? 1 : 1 + below(core::kActivationCount - 1));
    return net_.activation(x, function,
                           function == Activation::kLeakyRelu && one_in(2) ? -0.25 : kDefaultSlope);
  }

  Value sum(Value x, Value other) {
    if (one_in(2)) std::swap(x, other);
    return net_.add(x, other, one_in(6) ? 1.5 : 1);
  }

  Value product(Value x) {
    const int kind = below(5);
    if (kind == 0) return net_.scale(name(), x);
    if (kind == 1) return net_.multiply(x, like(x));
    return net_.multiply(
        x, net_.input(
               name(),
               {.channels = kind == 2 ? 1 : 0, .like = x, .size = kind < 4 ? 1 : 0, .gradient = one_in(3)}));
  }

  Value sometimes_product(Value x) { return one_in(2) ? product(x) : x; }

  Value pool(Value x) {
    PoolOptions options{.kernel = 3, .stride = one_in(2) ? 1 : 2, .padding = 1, .ceil_mode = one_in(3)};
    if (one_in(2)) {
      options.dilation = shape(x)[1] > 2 && one_in(4) ? 2 : 1;
      return net_.max_pool(x, options);
    }
    options.count_include_pad = one_in(2);
    options.divisor_override = one_in(6) ? 5 : 0;
    return net_.avg_pool(x, options);
  }

  Value enlarge(Value x) {
    if (shape(x)[1] > kSide) return pool(x);
    const int kind = below(5);
    if (kind == 0) return net_.pad(x, {0, 1, 1, 0});
    if (kind == 1) {
      const bool odd = one_in(2);
      return net_.conv_transpose(name(), x,
                                 {.out_channels = channels_,
                                  .kernel = odd ? 3 : 2,
                                  .stride = 2,
                                  .padding = odd ? 1 : 0,
                                  .bias = one_in(2),
                                  .output_padding = odd ? 1 : 0});
    }
    UpsampleOptions options{.scale = 2,
                            .mode = kind == 2 ? Interpolation::kNearest : Interpolation::kBilinear,
                            .align_corners = kind == 4};
    if (one_in(3)) options = {.like = any(), .mode = options.mode, .align_corners = options.align_corners};
    return net_.upsample(x, options);
  }

  Value concat(Value x) {
    if (net_.channels(x) > channels_) return net_.slice(x, one_in(2) ? channels_ : 1, channels_);
    const Value other = like(x);
    return net_.concat({x, other});
  }

  Value primitive(Value x) {
    switch (below(12)) {
      case 0:
        return conv(x, one_in(2) ? channels_ : 0);
      case 1:
        return norm(x);
      case 2:
        return activation(x);
      case 3:
        return sum(x, like(x));
      case 4:
        return one_in(2) ? net_.bias(name(), x) : net_.layer_norm(name(), x, 0.1);
      case 5:
        return product(x);
      case 6:
        return pool(x);
      case 7:
      case 8:
        return enlarge(x);
      case 9:
        return net_.shuffle(x, net_.channels(x) % 2 == 0 ? 2 : 3);
      default:
        return concat(x);
    }
  }

  // The runs of nodes that the forms and fusions are for.
  Value pattern(Value x) {
    const auto residual = [&](Value branch) {
      const Value scaled = sometimes_product(branch);
      return sum(scaled, like(x));
    };
    switch (below(11)) {
      case 0:
        return pool(relu(norm(x)));
      case 1:
        return one_in(2) ? conv(activation(norm(x))) : sum(conv(activation(norm(x))), x);
      case 2:
        return activation(norm(conv(x)));
      case 3:
        return residual(norm(conv(x)));
      case 4:
        return residual(activation(norm(conv(x))));
      case 5: {
        const Value shortcut = norm(one_in(2) ? conv(x) : x), branch = norm(conv(activation(norm(x))));
        return activation(sum(sometimes_product(branch), shortcut));
      }
      case 6: {  // Squeeze-excite.
        const Value normed =
            one_in(2) ? norm(one_in(2) ? conv(x, net_.channels(x)) : x) : activation(norm(x));
        Value means = net_.global_avg_pool(one_in(4) ? x : normed);
        if (one_in(2)) means = activation(net_.linear(name(), means, 2));
        const Value excited = net_.multiply(normed, activation(net_.linear(name(), means, net_.channels(x))));
        return one_in(2) ? excited : activation(sum(excited, one_in(2) ? like(x) : norm(x)));
      }
      case 7: {
        const Value wide = relu(norm(conv(x, 2 * channels_)));
        const std::vector<Value> halves = net_.split(wide, {channels_, channels_});
        const Value changed = activation(norm(halves[1]));
        return net_.concat({halves[0], changed});
      }
      case 8: {  // A dense block, whose norms share statistics.
        const Value grown = conv(relu(norm(x)), channels_);
        return conv(norm(net_.concat({x, grown})), channels_);
      }
      default: {
        const Value joined = residual(norm(conv(relu(norm(conv(x))))));
        return one_in(3) ? activation(joined) : relu(joined);
      }
    }
  }

  std::mt19937 random_;
  std::int64_t channels_;
  Network net_;
  std::vector<Value> values_{net_.x()};
};

}  // namespace

Spec random_network(std::uint64_t seed, DType dtype, int steps) {
  return {RandomNetwork(seed).build(steps), {kImages, kSide, kSide, dtype}};
}

}  // namespace twinfuse::test

// No expression draws twice unless C++ fixes the order, as it does in braces and for ?: but not for
// arguments.
#include "properties/random_spec.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "support/random_network.hpp"

namespace twinfuse::test {
namespace {

using core::text;

constexpr int kMaxChannels = 72;
constexpr int kMaxSide = 19;

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : counter_(core::mix(seed)) {}

  // Both ends included.
  int between(int low, int high) { return low + static_cast<int>(core::mix(counter_++) % (high - low + 1)); }
  bool percent(int chance) { return between(1, 100) <= chance; }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::uint64_t counter_;
};

// A window along the height or the width.
struct Axis {
  int size = 1, stride = 1, dilation = 1, before = 0, after = 0;

  int reach() const { return dilation * (size - 1) + 1; }
  int output(int input) const { return (input + before + after - reach()) / stride + 1; }
};

using Window = std::array<Axis, 2>;

std::string window_text(const Window& window) {
  const auto pair = [](int h, int w) { return h == w ? text(h) : text(h, ",", w); };
  const Axis &h = window[0], &w = window[1];
  return text(" r=", h.size, h.size == w.size ? "" : text(" s=", w.size),
              " stride=", pair(h.stride, w.stride), " pad=",
              h.before == h.after && w.before == w.after
                  ? pair(h.before, w.before)
                  : text(h.before, ",", h.after, ",", w.before, ",", w.after),
              h.dilation * w.dilation == 1 ? "" : " dilation=" + pair(h.dilation, w.dilation));
}

enum class Kind {
  kConvBn,
  kConvBias,
  kBatchNorm,
  kLayerNorm,
  kBias,
  kMaxPool,
  kAvgPool,
  kLinear,
  kBasic,
  kBottleneck,
};

struct Share {
  const char* name;
  int weight;
};

// In the order of Kind. Blocks are rare because each has many ops, which the graph API has to compile.
constexpr std::array<Share, 10> kShares{{{"convbn", 28},
                                         {"convbias", 24},
                                         {"batchnorm", 9},
                                         {"layernorm", 10},
                                         {"bias", 6},
                                         {"maxpool", 6},
                                         {"avgpool", 3},
                                         {"linear", 5},
                                         {"basic", 4},
                                         {"bottleneck", 5}}};

// Writes members one after the other, carrying the shape from each to the next.
class SpecWriter {
 public:
  explicit SpecWriter(std::uint64_t seed) : dice_(seed) {}

  std::string write() {
    const int members = dice_.percent(6) ? dice_.between(2, 3) : 1;
    alone_ = members == 1;
    aligned_ = dice_.percent(50);
    eval_ = dice_.percent(15);
    n_ = dice_.between(1, 4);
    for (int& side : sides_) side = dice_.between(dice_.percent(15) ? 1 : 4, kMaxSide);
    c_ = channels();
    for (int member = 0; member < members; ++member) {
      const Kind kind = draw_kind();
      out_ += text(member == 0 ? "" : "; ", kShares.at(static_cast<std::size_t>(kind)).name);
      if (member == 0) write_input(kind);
      write_own_keys(kind);
    }
    return out_;
  }

 private:
  template <class T>
  void key(const char* name, const T& value) {
    out_ += text(" ", name, "=", value);
  }

  Kind draw_kind() {
    int roll = dice_.between(1, 100), kind = 0;
    while ((roll -= kShares.at(kind).weight) > 0) ++kind;
    return static_cast<Kind>(kind);
  }

  int channels() {
    if (aligned_) return dice_.one_of({8, 8, 16, 16, 24, 32, 32, 40, 48, 64, 64, 72});
    return dice_.percent(45) ? dice_.one_of({1, 3, 5, 35}) : dice_.between(2, kMaxChannels);
  }

  int channels_in_groups(int groups) {
    if (groups == 1) return channels();
    const int step = aligned_ ? std::lcm(8, groups) : groups;
    return step * dice_.between(1, std::max(kMaxChannels / step, 1));
  }

  // The count itself is depthwise.
  int draw_groups(int count) {
    if (dice_.percent(65)) return 1;
    std::vector<int> divisors;
    for (int divisor = 2; divisor < count; ++divisor) {
      if (count % divisor == 0) divisors.push_back(divisor);
    }
    if (divisors.empty() || dice_.percent(35)) return count;
    return divisors[dice_.between(0, static_cast<int>(divisors.size()) - 1)];
  }

  void write_input(Kind kind) {
    const bool wide = kind == Kind::kLayerNorm && alone_ && dice_.percent(55);
    if (wide) {
      const int most = dice_.one_of({512, 2048, 10000});
      c_ = aligned_ ? 8 * dice_.between(10, most / 8) : dice_.between(80, most);
    }
    if (wide || ((kind == Kind::kLayerNorm || kind == Kind::kLinear) && dice_.percent(50))) {
      n_ = dice_.between(1, std::min(100000 / c_, 100));
      sides_ = {1, 1};
    }
    out_ += text(" n=", n_, " c=", c_, " h=", sides_[0], " w=", sides_[1]);
    key("dtype", dice_.one_of({"f16", "f16", "bf16", "f32", "f32"}));
    if (dice_.percent(50)) key("tf32", 0);
  }

  void write_own_keys(Kind kind) {
    switch (kind) {
      case Kind::kConvBn:
        write_convolution();
        if (dice_.percent(20)) key("bias", 1);
        [[fallthrough]];
      case Kind::kBatchNorm:
        write_activation();
        write_residual();
        return write_batch_norms(1);
      case Kind::kConvBias:
        write_convolution();
        write_activation();
        if (dice_.percent(30)) key("alpha1", dice_.one_of({"0.5", "2", "-1", "0.3"}));
        if (write_residual() && dice_.percent(50)) key("alpha2", dice_.one_of({"0.5", "2", "-1", "0"}));
        return;
      case Kind::kLayerNorm:
        key("mode", draw_mode());
        return write_eps();
      case Kind::kBias:
        return write_activation();
      case Kind::kMaxPool:
        return write_pooling_window();
      case Kind::kAvgPool:
        sides_ = {1, 1};
        return;
      case Kind::kLinear:
        c_ = channels();
        key("k", c_);
        return key("bias", dice_.percent(70));
      case Kind::kBasic:
      case Kind::kBottleneck:
        return write_block(kind == Kind::kBottleneck);
    }
  }

  // Without padding. Most are square in each respect, as most of people's are.
  Window draw_window() {
    Window window;
    const auto draw = [&](int Axis::*field, int percent_unequal, std::initializer_list<int> choices) {
      window[0].*field = dice_.one_of(choices);
      window[1].*field = dice_.percent(percent_unequal) ? dice_.one_of(choices) : window[0].*field;
    };
    draw(&Axis::size, 25, {1, 1, 1, 3, 3, 3, 3, 3, 2, 4, 5, 7});
    draw(&Axis::stride, 25, {1, 1, 1, 1, 1, 2, 2, 3});
    if (dice_.percent(20)) draw(&Axis::dilation, 40, {1, 2, 2, 2, 3});
    return window;
  }

  // Pads further where the window would not fit, which is never more than half of it on a side.
  void apply(Window window) {
    for (std::size_t i = 0; i < window.size(); ++i) {
      Axis& axis = window[i];
      while (sides_[i] + axis.before + axis.after < axis.reach()) {
        ++(axis.before < axis.after ? axis.before : axis.after);
      }
      sides_[i] = axis.output(sides_[i]);
    }
    out_ += window_text(window);
  }

  void write_convolution() {
    const int groups = draw_groups(c_);
    if (groups == 1 || groups < c_ || dice_.percent(30)) c_ = channels_in_groups(groups);
    key("k", c_);
    if (groups > 1) key("groups", groups);
    Window window = draw_window();
    const int style = dice_.between(1, 100);
    for (Axis& axis : window) {
      axis.before = axis.after = style <= 55 ? axis.reach() / 2 : 0;
      if (style <= 70) continue;
      // Up to so much that an output sees nothing but padding.
      axis.before = dice_.between(0, std::min(axis.reach(), 4));
      axis.after = style <= 78 ? axis.before : dice_.between(0, std::min(axis.reach(), 4));
    }
    apply(window);
  }

  void write_pooling_window() {
    Window window = draw_window();
    const bool unequal = dice_.percent(25);
    for (Axis& axis : window) {
      axis.dilation = 1;
      axis.before = dice_.between(0, axis.size / 2);
      axis.after = unequal ? dice_.between(0, axis.size / 2) : axis.before;
    }
    apply(window);
  }

  void write_block(bool bottleneck) {
    const int in = c_, width = bottleneck ? channels() : c_, groups = draw_groups(width);
    if (bottleneck) key("width", width);
    if (dice_.percent(50)) c_ = channels_in_groups(bottleneck ? 1 : groups);
    key("k", c_);
    if (groups > 1) key("groups", groups);
    Window window = dice_.percent(50) ? draw_window() : Window{{{.size = 3}, {.size = 3}}};
    const bool unequal = dice_.percent(25);
    for (Axis& axis : window) {
      // The two sides have to add up to this, or the shortcut would have another size.
      const int total = axis.reach() - 1;
      axis.before = unequal ? dice_.between(0, total) : total / 2;
      axis.after = total - axis.before;
    }
    apply(window);
    if (dice_.percent(20)) key("bias", 1);
    const bool projects = c_ != in || window[0].stride * window[1].stride > 1;
    write_batch_norms((bottleneck ? 3 : 2) + (projects ? 1 : 0));
  }

  void write_activation() { key("act", dice_.percent(60) ? "relu" : "none"); }

  bool write_residual() {
    const bool residual = alone_ && dice_.percent(35);
    if (residual) key("residual", 1);
    return residual;
  }

  std::string draw_mode() { return eval_ ? "eval" : dice_.percent(30) ? "frozen" : "train"; }

  void write_batch_norms(int count) {
    const bool can_train = n_ * sides_[0] * sides_[1] > 1;  // One value has no variance.
    const int listed = count > 1 && !eval_ && dice_.percent(30) ? count : 1;
    std::string modes;
    for (int i = 0; i < listed; ++i) {
      const std::string mode = draw_mode();
      modes += text(i == 0 ? "" : ",", mode == "train" && !can_train ? "frozen" : mode);
    }
    key("mode", modes);
    write_eps();
    if (dice_.percent(20)) key("momentum", dice_.one_of({"0", "0.01", "0.5", "1"}));
  }

  void write_eps() {
    if (dice_.percent(20)) key("eps", dice_.one_of({"1e-7", "1e-3", "0.1"}));
  }

  Dice dice_;
  bool alone_ = true;
  bool aligned_ = false;  // Every channel count is a multiple of 8, as most of cuDNN's fusions need.
  bool eval_ = false;
  int n_ = 1, c_ = 1;
  std::array<int, 2> sides_ = {};
  std::string out_;
};

}  // namespace

std::string random_spec(std::uint64_t seed) {
  constexpr std::array kTypes{DType::kF16, DType::kBF16, DType::kF32};
  if (seed >= kFirstNetworkSeed)
    return to_string(random_network(core::mix(seed), kTypes.at(seed / 16 % 3), 3));
  return SpecWriter(seed).write();
}

}  // namespace twinfuse::test

#include "tensors.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "train_demo/errors.hpp"
#include "train_demo/half.hpp"

namespace bench {
namespace {

using twinfuse::DType;
using twinfuse::element_count;
using twinfuse::ParameterInfo;
using twinfuse::TensorView;

constexpr std::int64_t kInspectedValues = 1 << 16;

// Picks from a table, since rounding millions of values to 16 bits takes longer than timing them.
template <class T>
std::vector<T> random_values(std::int64_t count, float deviation, std::uint64_t seed) {
  std::mt19937 engine(seed);
  const float bound = deviation * std::sqrt(3.0F);
  std::uniform_real_distribution<float> uniform(-bound, bound);
  std::array<T, 1 << 14> table{};
  for (T& value : table) value = T(uniform(engine));
  std::vector<T> values(count);
  for (T& value : values) value = table[engine() % table.size()];
  return values;
}

DType type_of(const ParameterInfo& info, DType weight_type) {
  return info.follows_activations() ? weight_type : DType::kF32;
}

}  // namespace

TensorView Tensors::zeros(const twinfuse::Shape& shape, DType dtype) {
  buffers_.push_back(device_.context.allocate(element_count(shape) * size_of(dtype)));
  return {buffers_.back().data(), dtype, shape};
}

TensorView Tensors::random(const twinfuse::Shape& shape, DType dtype, float deviation) {
  buffers_.push_back(train::with_host_type(dtype, [&]<class T>(T) {
    return device_.upload(random_values<T>(element_count(shape), deviation, buffers_.size()));
  }));
  return {buffers_.back().data(), dtype, shape};
}

std::vector<TensorView> Tensors::parameters(const twinfuse::Layer& layer, DType weight_type) {
  std::vector<TensorView> views;
  for (const ParameterInfo& info : layer.parameters()) {
    const std::vector<float> initial = info.initial_values(0);
    const DType dtype = type_of(info, weight_type);
    buffers_.push_back(train::with_host_type(
        dtype, [&]<class T>(T) { return device_.upload(std::vector<T>(initial.begin(), initial.end())); }));
    views.push_back(info.view(buffers_.back().data(), dtype));
  }
  return views;
}

std::vector<TensorView> Tensors::gradients(const twinfuse::Layer& layer, DType weight_type,
                                           bool (*wanted)(const ParameterInfo&)) {
  std::vector<TensorView> views;
  for (const ParameterInfo& info : layer.parameters()) {
    const DType dtype = type_of(info, weight_type);
    views.push_back(wanted(info) ? info.view(zeros(info.shape, dtype).data, dtype) : TensorView{});
  }
  return views;
}

void Tensors::require_computed(std::string_view name, const TensorView& view) const {
  const float size = train::with_host_type(view.dtype, [&]<class T>(T) {
    float sum = 0;
    for (const T value : device_.read<T>(view.data, std::min(element_count(view.shape), kInspectedValues))) {
      sum += std::fabs(static_cast<float>(value));
    }
    return sum;
  });
  if (!std::isfinite(size) || size == 0) {
    train::fail("The magnitudes of ", name, " add up to ", size, ", so the time means nothing.");
  }
}

bool is_conv_weight(const ParameterInfo& info) { return info.kind == twinfuse::ParameterKind::kConvWeight; }

}  // namespace bench

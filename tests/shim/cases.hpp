// Calls of the fused ops, and what each should give, as plain loops in f64.
#pragma once

#include <cudnn.h>

#include <map>
#include <optional>
#include <set>

#include "ops/ports.hpp"

namespace twinfuse::test {

enum class Form { kNhwc, kNchw, kPaddedRows };

struct Case {
  std::string name;
  int op = 0;
  std::set<core::Port> ports = {};  // The tensors that the program has.
  bool relu = false;
  core::Geometry shape = {};
  DType dtype = DType::kF16;
  std::optional<DType> scale_dtype = {};  // Unset is `dtype`.
  Form form = Form::kNhwc;
  bool aligned = true;      // False puts each pointer one element off, and declares that.
  bool flipped = false;     // CUDNN_CONVOLUTION.
  bool cudnn_runs = false;  // cuDNN itself is known to get it right, in f16 and f32.
};

inline constexpr std::int64_t kValueCount = 32;
inline constexpr double kEps = 0.001, kMomentum = 0.25;

// With each optional tensor present and absent, and in each layout. The first is the op as frameworks call
// it.
std::vector<Case> cases_of(int op, DType dtype = DType::kF16);

// Dense NHWC or KRSC. A mask has 1 for each element whose bit is set.
using Tensors = std::map<core::Port, std::vector<double>>;

Shape shape_of(const Case& of, core::Port port);
// Halves, which every type holds exactly. So a ReLU's input is often exactly zero, and never just beside it.
Tensors inputs_of(const Case& of);
// Also those that the case does not ask for.
Tensors outputs_of(const Case& of, const Tensors& inputs);

}  // namespace twinfuse::test

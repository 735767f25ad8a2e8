// Batch norm's forward ops.
#include <cmath>

#include "base/numeric.hpp"
#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;

struct Statistics {
  std::vector<double> mean, centred_squares;
};

template <class T>
std::vector<double> sum_values(const core::Geometry& shape, const T* x) {
  return sum_by_channel(shape, [=](std::int64_t i, std::int64_t) { return double{x[i]}; });
}

template <class T>
std::vector<double> sum_squares(const core::Geometry& shape, const T* x, const std::vector<double>& about) {
  return sum_by_channel(shape, [x, centre = about.data()](std::int64_t i, std::int64_t c) {
    const double distance = x[i] - centre[c];
    return distance * distance;
  });
}

// Two passes, so that a large mean cancels nothing. The first is about the first row, so a constant comes out
// exactly.
template <class T>
Statistics measure(const core::Geometry& shape, const T* x) {
  std::vector<double> mean =
      sum_by_channel(shape, [=](std::int64_t i, std::int64_t c) { return double{x[i]} - x[c]; });
  for (std::int64_t c = 0; c < shape.c; ++c) mean[c] = x[c] + mean[c] / static_cast<double>(shape.rows());
  return {mean, sum_squares(shape, x, mean)};
}

template <class T>
Statistics read_moments(const Call<T>& call) {
  const core::Op& op = call.op();
  Statistics batch{{call[kMoment1], call[kMoment1] + op.shape.c},
                   {call[kMoment2], call[kMoment2] + op.shape.c}};
  if (op.moments() != core::Moments::kRaw) return batch;
  for (std::int64_t c = 0; c < op.shape.c; ++c) {
    const double sum = batch.mean[c];
    batch.mean[c] = sum / static_cast<double>(op.shape.rows());
    batch.centred_squares[c] = core::relu(batch.centred_squares[c] - sum * batch.mean[c]);
  }
  return batch;
}

template <class T>
T inverse_std(const core::Op& op, double variance) {
  return static_cast<T>(core::round_to(op.stat_dtype(), 1 / std::sqrt(variance + op.eps)));
}

template <class T>
struct Folded {
  std::vector<T> scale, bias;
};

template <class T>
Folded<T> fold(const Call<T>& call, const T* mean, const T* invstd) {
  const core::Op& op = call.op();
  Folded<T> folded{std::vector<T>(op.shape.c), std::vector<T>(op.shape.c)};
  for (std::int64_t c = 0; c < op.shape.c; ++c) {
    // The bias is made for the scale as stored, or a large mean would magnify that rounding.
    const double scale = core::round_to(op.stat_dtype(), double{call[kGamma][c]} * invstd[c]);
    folded.scale[c] = static_cast<T>(core::round_to(op.scale_dtype(), scale));
    folded.bias[c] = static_cast<T>(core::round_to(op.scale_dtype(), call[kBeta][c] - mean[c] * scale));
  }
  return folded;
}

// Writes mean and invstd, and moves the running values.
template <class T>
Folded<T> fold_batch(const Call<T>& call, const Statistics& batch) {
  const core::Op& op = call.op();
  const auto count = static_cast<double>(op.shape.rows());
  const auto blend = [&](T& running, double value) {
    running = static_cast<T>((1 - op.momentum) * running + op.momentum * value);
  };
  for (std::int64_t c = 0; c < op.shape.c; ++c) {
    call[kMean][c] = static_cast<T>(core::round_to(op.stat_dtype(), batch.mean[c]));
    call[kInvStd][c] = inverse_std<T>(op, batch.centred_squares[c] / count);
    blend(call[kRunningMean][c], batch.mean[c] + (op.prologue.shifted ? call[kShift][c] : 0));
    blend(call[kRunningVar][c], batch.centred_squares[c] / std::max(count - 1, 1.0));
  }
  std::vector<T> invstd(call[kInvStd], call[kInvStd] + op.shape.c);
  for (std::int64_t c = 0; c < op.shape.c; ++c) {
    if (core::is_constant(op.prologue.moments, batch.centred_squares[c])) invstd[c] = 0;
  }
  return fold(call, call[kMean], invstd.data());
}

template <class T>
Folded<T> fold_running(const Call<T>& call) {
  const core::Op& op = call.op();
  std::vector<T> invstd(op.shape.c);
  for (std::int64_t c = 0; c < op.shape.c; ++c) invstd[c] = inverse_std<T>(op, call[kRunningVar][c]);
  if (op.mode == Mode::kFrozen) {
    std::copy_n(call[kRunningMean], op.shape.c, call[kMean]);
    std::ranges::copy(invstd, call[kInvStd]);
  }
  return fold(call, call[kRunningMean], invstd.data());
}

// y = [relu](value(i, channel))
template <class T, class Value>
void activate(const Call<T>& call, const Value& value) {
  if (const core::Geometry& shape = call.op().shape; call.op().epilogue.activation.passes_zero) {
    const Scratch<T> passes = make_scratch<T>(shape.rows() * shape.c);
    for_each_element(shape, [value, to = passes.get()](std::int64_t i, std::int64_t c) {
      to[i] = value(i, c) < 0 ? 0 : 1;
    });
    write_mask(call, shape, passes.get());
  }
  const core::Op& op = call.op();
  T* const y = call[kY];
  if (op.has_relu()) {
    for_each_element(op.shape, [=](std::int64_t i, std::int64_t c) { y[i] = core::relu(value(i, c)); });
  } else {
    for_each_element(op.shape, [=](std::int64_t i, std::int64_t c) { y[i] = value(i, c); });
  }
}

template <class T>
void apply_tail(const Call<T>& call, const T* scale, const T* bias) {
  const core::Op& op = call.op();
  const T *x = call[kX], *z = call[kZ], *z_scale = call[kZScale], *z_bias = call[kZBias];
  const auto normal = [=](std::int64_t i, std::int64_t c) { return x[i] * scale[c] + bias[c]; };
  if (op.has_general_stages()) {
    apply_epilogue(call, op.shape, x, scale, bias);
  } else if (op.epilogue.residual == core::Residual::kNone) {
    activate(call, normal);
  } else if (op.epilogue.residual == core::Residual::kPlain) {
    activate(call, [=](std::int64_t i, std::int64_t c) { return normal(i, c) + z[i]; });
  } else {
    activate(call,
             [=](std::int64_t i, std::int64_t c) { return normal(i, c) + (z[i] * z_scale[c] + z_bias[c]); });
  }
  if (!op.has_mask() || op.epilogue.activation.passes_zero) return;
  round_values(call[kY], op.shape.rows() * op.shape.c, op.dtype);
  activation_mask(call);
}

}  // namespace

template <class T>
void write_moments(const Call<T>& call, const core::Geometry& shape, const T* values) {
  const auto write = [&](const std::vector<double>& first, const std::vector<double>& second) {
    std::ranges::copy(first, call[kMoment1]);
    std::ranges::copy(second, call[kMoment2]);
  };
  if (call.op().moments() == core::Moments::kRaw) {
    write(sum_values(shape, values), sum_squares(shape, values, std::vector<double>(shape.c)));
  } else {
    const Statistics batch = measure(shape, values);
    write(batch.mean, batch.centred_squares);
  }
}

template <class T>
void stats(const Call<T>& call) {
  write_moments(call, call.op().shape, call[kX]);
}

template <class T>
void finalize(const Call<T>& call) {
  const Folded<T> folded =
      call.op().mode == Mode::kTrain ? fold_batch(call, read_moments(call)) : fold_running(call);
  std::ranges::copy(folded.scale, call[kScale]);
  std::ranges::copy(folded.bias, call[kBias]);
}

template <class T>
void tail(const Call<T>& call) {
  apply_tail(call, call[kScale], call[kBias]);
  if (!call.op().epilogue.pivoted) return;
  T* const pivot = call[kPivot];
  for (std::int64_t c = 0; c < call.op().shape.c; ++c)
    pivot[c] = static_cast<T>(core::pivot_of(call.op().dtype, call[kBeta][c]));
  for_each_element(call.op().shape,
                   [pivot, y = call[kY]](std::int64_t i, std::int64_t c) { y[i] -= pivot[c]; });
}

template <class T>
void norm(const Call<T>& call) {
  const Folded<T> folded = fold_batch(call, measure(call.op().shape, call[kX]));
  apply_tail(call, folded.scale.data(), folded.bias.data());
}

template void write_moments(const Call<float>&, const core::Geometry&, const float*);
template void write_moments(const Call<double>&, const core::Geometry&, const double*);
TWINFUSE_INSTANTIATE(stats);
TWINFUSE_INSTANTIATE(finalize);
TWINFUSE_INSTANTIATE(tail);
TWINFUSE_INSTANTIATE(norm);

}  // namespace twinfuse::reference

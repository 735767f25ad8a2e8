// Recording an activation's decisions, and applying them to a gradient.
#include <array>

#include "ops/mask.hpp"
#include "reference/activation.hpp"
#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;
using core::Gate;

// Gate::kBits is handled a word at a time, which vectorizes. Words are little-endian, as a GPU's are.
using Word = std::uint32_t;
constexpr std::int64_t kWordBits = 32;
constexpr std::array<Word, kWordBits> kBit = [] {
  std::array<Word, kWordBits> bits = {};
  for (int i = 0; i < kWordBits; ++i) bits[i] = Word{1} << i;
  return bits;
}();

// Calls body(word, its first element, its element count) for the words that cover `count` elements.
template <class Body>
void for_each_word(std::int64_t count, const Body& body) {
  for_each_range(count, kTaskElements, [&](std::int64_t first, std::int64_t last) {
    const Body local = body;
    for (; first + kWordBits <= last; first += kWordBits) local(first / kWordBits, first, kWordBits);
    if (first < last) local(first / kWordBits, first, last - first);
  });
}

// Calls body(i, row, channel) for each element. One thread takes a whole row.
template <class Body>
void for_each_position(const core::Geometry& shape, const Body& body) {
  for_each_range(shape.rows(), divide_up(kTaskElements, shape.c), [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      for (std::int64_t c = 0; c < shape.c; ++c) body(row * shape.c + c, row, c);
    }
  });
}

template <class T>
void write_bits(const core::Geometry& shape, const T* y, Word* mask) {
  for_each_word(shape.rows() * shape.c, [=](std::int64_t word, std::int64_t first, std::int64_t count) {
    Word bits = 0;
#pragma omp simd reduction(| : bits)
    for (std::int64_t i = 0; i < count; ++i) bits |= kBit[i] & (y[first + i] <= 0 ? Word{0} : ~Word{0});
    mask[word] = bits;
  });
}

template <class T>
void gate_by_bits(const core::Geometry& shape, const Word* mask, const T* dy, T* gated) {
  for_each_word(shape.rows() * shape.c, [=](std::int64_t word, std::int64_t first, std::int64_t count) {
    const Word bits = mask[word];
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) {
      const T value = dy[first + i];
      gated[first + i] = (bits & kBit[i]) != 0 ? value : T{0};
    }
  });
}

// No byte of this packing holds two rows, so threads never share one.
template <class T>
void write_legacy_words(const core::Geometry& shape, const T* y, std::uint8_t* mask) {
  for_each_position(shape, [=](std::int64_t i, std::int64_t row, std::int64_t c) {
    const std::int64_t position = core::mask_position(Gate::kLegacyWords, shape.rows(), shape.c, row, c);
    if (y[i] <= 0) mask[position / 8] |= 1U << (position % 8);
  });
}

// The largest value that is stored as zero: half of the type's smallest subnormal.
double largest_zero(DType dtype) {
  if (dtype == DType::kF16) return 0x1p-25;
  if (dtype == DType::kBF16) return 0x1p-134;
  return dtype == DType::kF32 ? 0x1p-150 : 0;
}

template <class T>
void gate_by_recomputing(const Call<T>& call, const T* dy, T* gated) {
  const T *x = call[kX], *mean = call[kMean], *invstd = call[kInvStd], *gamma = call[kGamma],
          *beta = call[kBeta];
  const auto zero = static_cast<T>(largest_zero(call.op().dtype));
  for_each_element(call.op().shape, [=](std::int64_t i, std::int64_t c) {
    const T value = dy[i];
    gated[i] = (x[i] - mean[c]) * (gamma[c] * invstd[c]) + beta[c] <= zero ? T{0} : value;
  });
}

// For any activation but a ReLU.
template <class T>
void apply_derivative(const Call<T>& call, const T* dy, T* gated) {
  const core::Op& op = call.op();
  const core::ActivationStage stage = op.activation();
  for_each_position(op.shape, [&](std::int64_t i, std::int64_t row, std::int64_t c) {
    const T u = stage.gate == Gate::kRecompute
                    ? (call[kX][i] - call[kMean][c]) * (call[kGamma][c] * call[kInvStd][c]) + call[kBeta][c]
                    : call[kU][i];
    const bool inside = stage.has_mask() ? core::mask_passes(call.bytes(kMask), stage.gate, op.shape.rows(),
                                                             op.shape.c, row, c)
                                         : is_inside(stage.function, u);
    const double derivative = curve_at(stage, u, inside).derivative;
    gated[i] =
        derivative == 0 && stage.kinks().count > 0 && !inside ? T{0} : static_cast<T>(dy[i] * derivative);
  });
  round_values(gated, op.shape.rows() * op.shape.c, op.dtype);
}

}  // namespace

template <class T>
void apply_gate(const Call<T>& call, const T* dy, T* gated) {
  const core::Geometry& shape = call.op().shape;
  const std::uint8_t* const mask = call.bytes(kMask);
  if (!call.op().activation().is_relu_or_none()) return apply_derivative(call, dy, gated);
  switch (call.op().gate()) {
    case Gate::kInput:  // Never a ReLU's.
    case Gate::kNone:
      return for_each_index(shape.rows() * shape.c, [=](std::int64_t i) { gated[i] = dy[i]; });
    case Gate::kRecompute:
      return gate_by_recomputing(call, dy, gated);
    case Gate::kBits:
      return gate_by_bits(shape, reinterpret_cast<const Word*>(mask), dy, gated);
    case Gate::kLegacyWords:
      return for_each_position(shape, [=](std::int64_t i, std::int64_t row, std::int64_t c) {
        gated[i] = core::mask_passes(mask, Gate::kLegacyWords, shape.rows(), shape.c, row, c) ? dy[i] : T{0};
      });
  }
}

template <class T>
void write_mask(const Call<T>& call, const core::Geometry& shape, const T* y) {
  const core::Op& op = call.op();
  if (!op.has_mask()) return;
  std::uint8_t* const mask = call.bytes(kMask);
  std::fill_n(mask, core::mask_bytes(op.gate(), shape.rows(), shape.c), 0);
  if (op.gate() == Gate::kBits) {
    write_bits(shape, y, reinterpret_cast<Word*>(mask));
  } else {
    write_legacy_words(shape, y, mask);
  }
}

template <class T>
void activation_mask(const Call<T>& call) {
  const core::Op& op = call.op();
  if (op.activation().is_relu_or_none()) return write_mask(call, op.shape, call[kY]);
  std::vector<T> inside(call[kY], call[kY] + op.shape.rows() * op.shape.c);
  for (T& value : inside) value = is_inside(op.activation().function, value) ? 1 : 0;
  write_mask(call, op.shape, inside.data());
}

template <class T>
void activation_grad(const Call<T>& call) {
  const core::Op& op = call.op();
  if (op.epilogue.accumulate) {
    const std::int64_t count = op.shape.rows() * op.shape.c;
    for_each_index(count, [dx = call[kDx], dy = call[kDy]](std::int64_t i) { dx[i] += dy[i]; });
    round_values(call[kDx], count, op.dtype);
  }
  apply_gate(call, call[op.epilogue.accumulate ? kDx : kDy], call[kDx]);
  if (op.epilogue.bn_sums) write_bn_sums(call, call[kDx]);
  if (op.factor() != core::Factor::kNone) apply_factor(call, call[kDx], call[kDx]);
}

template void apply_gate(const Call<float>&, const float*, float*);
template void apply_gate(const Call<double>&, const double*, double*);
template void write_mask(const Call<float>&, const core::Geometry&, const float*);
template void write_mask(const Call<double>&, const core::Geometry&, const double*);
TWINFUSE_INSTANTIATE(activation_mask);
TWINFUSE_INSTANTIATE(activation_grad);

}  // namespace twinfuse::reference

#include "twinfuse/tensor.hpp"

#include <array>

#include "base/quote.hpp"
#include "base/text.hpp"

namespace twinfuse {
namespace {

struct TypeFacts {
  std::string_view name;
  std::size_t bytes;
};

const TypeFacts& facts(DType dtype) {
  static constexpr std::array<TypeFacts, 7> kFacts{
      {{"f16", 2}, {"bf16", 2}, {"f32", 4}, {"f64", 8}, {"u8", 1}, {"i32", 4}, {"i64", 8}}};
  const auto index = static_cast<std::size_t>(dtype);
  core::require(index < kFacts.size(), "The value ", static_cast<int>(dtype), " is not a DType.");
  return kFacts[index];
}

}  // namespace

std::size_t size_of(DType dtype) { return facts(dtype).bytes; }

std::string_view to_string(DType dtype) { return facts(dtype).name; }

DType parse_dtype(std::string_view text) {
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32, DType::kF64}) {
    if (text == to_string(dtype)) return dtype;
  }
  core::fail(ErrorCode::kInvalidArgument, "The type ", core::quote(text),
             " is unknown; use f16, bf16 or f32.");
}

std::int64_t element_count(const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count)) {
      core::fail(ErrorCode::kInvalidArgument, "The shape ", core::shape_text(shape),
                 " has a negative extent or more than 2^63 elements.");
    }
  }
  return count;
}

}  // namespace twinfuse

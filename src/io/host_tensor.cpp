#include "io/host_tensor.hpp"

#include "base/numeric.hpp"
#include "base/text.hpp"

namespace twinfuse {
namespace io {

HostTensor make_tensor(Shape shape, DType dtype) {
  const std::size_t bytes = element_count(shape) * size_of(dtype);
  return {dtype, std::move(shape), std::vector<std::byte>(bytes)};
}

HostTensor convert(const HostTensor& tensor, DType dtype) {
  require_whole(tensor);
  if (tensor.dtype == dtype) return tensor;
  HostTensor out = make_tensor(tensor.shape, dtype);
  const std::int64_t count = element_count(tensor.shape);
  for (std::int64_t i = 0; i < count; ++i) {
    core::store(out.bytes.data(), dtype, i, core::load(tensor.bytes.data(), tensor.dtype, i));
  }
  return out;
}

void require_whole(const HostTensor& tensor, std::string_view name) {
  const std::size_t bytes = tensor.bytes.size(), each = size_of(tensor.dtype);
  core::require(bytes % each == 0 && bytes / each == static_cast<std::size_t>(element_count(tensor.shape)),
                name.empty() ? "A tensor" : core::text("The tensor '", name, "'"), " has ", bytes,
                " bytes, which does not match its shape ", core::shape_text(tensor.shape), " in ",
                to_string(tensor.dtype), ".");
}

}  // namespace io

HostTensor HostTensor::from_values(std::span<const double> values, Shape shape, DType dtype) {
  core::require(core::is_floating(dtype), "Values can be rounded to a floating type only, not to ",
                to_string(dtype), ".");
  const std::int64_t count = element_count(shape);
  core::require(std::ssize(values) == count, "The shape ", core::shape_text(shape), " needs ", count,
                " values, not ", values.size(), ".");
  HostTensor out = io::make_tensor(std::move(shape), dtype);
  for (std::int64_t i = 0; i < count; ++i) core::store(out.bytes.data(), dtype, i, values[i]);
  return out;
}

std::vector<double> HostTensor::values() const {
  io::require_whole(*this);
  std::vector<double> out(element_count(shape));
  for (std::int64_t i = 0; i < std::ssize(out); ++i) out[i] = core::load(bytes.data(), dtype, i);
  return out;
}

}  // namespace twinfuse

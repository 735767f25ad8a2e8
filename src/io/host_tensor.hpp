#pragma once

#include <string_view>

#include "twinfuse/tensor_file.hpp"

namespace twinfuse::io {

// Zeroes.
HostTensor make_tensor(Shape shape, DType dtype);
// A copy, rounded to the floating type `dtype`.
HostTensor convert(const HostTensor& tensor, DType dtype);
// Throws unless the tensor has as many bytes as its shape and type need. `name` may be empty.
void require_whole(const HostTensor& tensor, std::string_view name = {});

}  // namespace twinfuse::io

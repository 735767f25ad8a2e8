// Matrix products on one thread. Eigen's are slow to compile, so only gemm.cpp sees them.
#pragma once

#include <cstdint>

namespace twinfuse::reference {

// Row-major, with `stride` elements from one row to the next.
template <class T>
struct Matrix {
  T* data;
  std::int64_t rows, columns, stride;
};

// out = a * b
template <class T>
void multiply(const Matrix<const T>& a, const Matrix<const T>& b, const Matrix<T>& out);

// out += transpose(a) * b
template <class T>
void add_transposed_product(const Matrix<const T>& a, const Matrix<const T>& b, const Matrix<T>& out);

}  // namespace twinfuse::reference

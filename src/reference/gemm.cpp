#include "reference/gemm.hpp"

// Eigen's path for tiny products rounds differently as the output's alignment changes, so it is turned off.
#define EIGEN_GEMM_TO_COEFFBASED_THRESHOLD 1
#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Core>
#include <type_traits>

namespace twinfuse::reference {
namespace {

template <class T>
auto as_eigen(const Matrix<T>& matrix) {
  using Plain = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using Mapped = std::conditional_t<std::is_const_v<T>, const Plain, Plain>;
  return Eigen::Map<Mapped, Eigen::Unaligned, Eigen::OuterStride<>>(matrix.data, matrix.rows, matrix.columns,
                                                                    Eigen::OuterStride<>(matrix.stride));
}

}  // namespace

template <class T>
void multiply(const Matrix<const T>& a, const Matrix<const T>& b, const Matrix<T>& out) {
  as_eigen(out).setZero().noalias() += as_eigen(a) * as_eigen(b);
}

template <class T>
void add_transposed_product(const Matrix<const T>& a, const Matrix<const T>& b, const Matrix<T>& out) {
  as_eigen(out).noalias() += as_eigen(a).transpose() * as_eigen(b);
}

template void multiply(const Matrix<const float>&, const Matrix<const float>&, const Matrix<float>&);
template void multiply(const Matrix<const double>&, const Matrix<const double>&, const Matrix<double>&);
template void add_transposed_product(const Matrix<const float>&, const Matrix<const float>&,
                                     const Matrix<float>&);
template void add_transposed_product(const Matrix<const double>&, const Matrix<const double>&,
                                     const Matrix<double>&);

}  // namespace twinfuse::reference

#include "native/conv/partial_products.cuh"

namespace twinfuse::native {
namespace {

// For parts that are laid out as the matrix is, with any sums behind it.
template <class T>
struct InOrder {
  __device__ void write(unsigned quad, const Quad& total) const {
    if (quad < matrix_quads) {
      Pack<T, 4>::of(total.values).store(matrix, quad);
    } else if (sums != nullptr) {
      total.store(sums, quad - matrix_quads);
    }
  }

  unsigned matrix_quads;
  T* matrix;
  float* sums;
};

}  // namespace

void add_partial_products(const Launch& launch, int parts, bool sums) {
  const core::Geometry& g = launch.op.shape;
  const auto matrix_quads = static_cast<unsigned>(g.k * g.r * g.s * (g.c / g.groups) / 4),
             quads = matrix_quads + static_cast<unsigned>(sums ? g.k / 4 : 0);
  const auto add = [&]<class T>(T* matrix) {
    add_parts(launch, parts, quads, InOrder<T>{matrix_quads, matrix, launch.args.as<float>(Port::kSums)});
  };
  if (launch.op.kind == core::OpKind::kProducts) {
    add(launch.args.as<float>(Port::kProducts));
  } else if (launch.op.dtype == DType::kF16) {
    add(launch.args.as<__half>(Port::kDw));
  } else {
    add(launch.args.as<__nv_bfloat16>(Port::kDw));
  }
}

}  // namespace twinfuse::native

// The gradient of a norm that a squeeze-excite follows, from sums over each image.
#include "reference/activation.hpp"
#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;

template <class T>
class ExcitedActivation {
 public:
  // At element i, which is in channel c.
  ExcitedActivation(const Call<T>& call, std::int64_t i, std::int64_t c) {
    if (call[kBeta] == nullptr) return;
    const core::ActivationStage stage = call.op().activation();
    const double u =
        (double{call[kX][i]} - call[kMean][c]) * call[kGamma][c] * call[kInvStd][c] + call[kBeta][c];
    inside_ = is_inside(stage.function, u);
    curve_ = curve_at(stage, u, inside_);
  }

  double value() const { return curve_.value; }
  double gate(double gradient) const {
    return !inside_ && curve_.derivative == 0 ? 0 : gradient * curve_.derivative;
  }

 private:
  bool inside_ = true;
  Curve curve_{0, 1};
};

}  // namespace

template <class T>
void plane_sums(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  const std::int64_t image = g.h * g.w * g.c;
  parallel_for(g.n, [&](std::int64_t n) {
    std::vector<double> products(core::kPlaneSumCount * g.c), dfactor(g.c);
    for (std::int64_t i = n * image; i < (n + 1) * image; ++i) {
      const std::int64_t c = i % g.c;
      const ExcitedActivation<T> activation(call, i, c);
      const double dy = call[kDy][i], centred = double{call[kX][i]} - call[kMean][c];
      dfactor[c] += dy * activation.value();
      products[c] += activation.gate(dy);
      products[g.c + c] += activation.gate(dy) * centred;
      products[2 * g.c + c] += activation.gate(1);
      products[3 * g.c + c] += activation.gate(1) * centred;
    }
    std::ranges::copy(dfactor, call[kDFactor] + n * g.c);
    std::ranges::copy(products, call[kProducts] + n * core::kPlaneSumCount * g.c);
  });
}

template <class T>
void excited_sums(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  std::vector<double> dbeta(g.c), products(g.c);
  for (std::int64_t i = 0; i < g.n * g.c; ++i) {
    const std::int64_t c = i % g.c;
    const T* const own = call[kProducts] + i / g.c * core::kPlaneSumCount * g.c + c;
    const double factor = call[kFactor][i], share = call[kZ][i] / static_cast<double>(g.h * g.w);
    dbeta[c] += factor * own[0] + share * own[2 * g.c];
    products[c] += factor * own[g.c] + share * own[3 * g.c];
  }
  finish_bn_sums(call, dbeta, products);
}

template <class T>
void excited_apply(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  const std::int64_t pixels = g.h * g.w;
  parallel_for(g.n, [&](std::int64_t n) {
    for (std::int64_t i = n * pixels * g.c; i < (n + 1) * pixels * g.c; ++i) {
      const std::int64_t c = i % g.c;
      const double dy = double{call[kDy][i]} * call[kFactor][n * g.c + c] +
                        call[kZ][n * g.c + c] / static_cast<double>(pixels);
      call[kDx][i] = static_cast<T>(call[kCoefDy][c] * ExcitedActivation<T>(call, i, c).gate(dy) +
                                    double{call[kCoefX][c]} * call[kX][i] + call[kCoefBias][c]);
    }
  });
}

TWINFUSE_INSTANTIATE(plane_sums);
TWINFUSE_INSTANTIATE(excited_sums);
TWINFUSE_INSTANTIATE(excited_apply);

}  // namespace twinfuse::reference

#pragma once

namespace twinfuse::native {

// The factors of g and of x, and the constant, whose sum is a training batch norm's dx.
struct Coefficients {
  float dy, x, constant;
};

__device__ inline Coefficients coefficients(float gamma, float mean, float invstd, float dgamma, float dbeta,
                                            float rows) {
  const float scale = gamma * invstd, slope = -scale * invstd * dgamma / rows;
  return {scale, slope, -scale * dbeta / rows - slope * mean};
}

}  // namespace twinfuse::native

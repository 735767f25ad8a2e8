// Inputs, a comparison and exit statuses for the examples. It uses neither twinfuse nor CUDA.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <random>
#include <string_view>
#include <vector>

namespace example {

using Values = std::vector<double>;

// Shares of a tensor's largest value: eight roundings to f16, and long sums in f32 without TF32.
constexpr double kHalfTolerance = 4e-3, kFloatTolerance = 1e-4;

// Sixteenths from -1 to 1, which every floating type holds exactly.
inline Values random_values(std::int64_t count, unsigned seed) {
  std::mt19937 bits(seed);
  Values values(count);
  for (double& value : values) value = static_cast<double>(bits() % 33) / 16 - 1;
  return values;
}

// Prints the worst difference as a share of the largest right value. A NaN never agrees.
inline bool agrees(std::string_view name, const Values& values, const Values& right, double tolerance) {
  double worst = values.size() == right.size() ? 0 : NAN, largest = 0;
  for (std::size_t i = 0; i < right.size() && !std::isnan(worst); ++i) {
    worst = std::max(std::abs(values[i] - right[i]), worst);  // std::max keeps a NaN that comes first.
    largest = std::max(largest, std::abs(right[i]));
  }
  const bool close = worst <= tolerance * largest;
  std::cout << (close ? "right  " : "WRONG  ") << name << ": off by " << worst / largest << ", limit "
            << tolerance << std::endl;
  return close;
}

// The exit status where there is no usable GPU: a skip, unless TWINFUSE_REQUIRE_GPU=1.
inline int without_gpu(std::string_view found) {
  std::cerr << "This example needs a GPU. Got: " << found << '\n';
  const char* required = std::getenv("TWINFUSE_REQUIRE_GPU");
  return required != nullptr && std::string_view(required) == "1" ? 1 : 77;
}

// The exit status of `body`, which returns one or throws.
template <class Body>
int exit_status(const Body& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    std::cerr << "Failed: " << error.what() << '\n';
    return 1;
  }
}

}  // namespace example

// The input is a photo's EXIF block, from its TIFF header on.
#include <array>
#include <vector>

#include "harness.hpp"
#include "train_demo/data/geometry.hpp"

namespace twinfuse::test {
namespace {

using Turns = std::array<bool, 3>;

// From a copy of the exact size, so that a read past the end is a finding.
Turns turns_of(std::string_view exif) {
  const train::Orientation found =
      train::exif_orientation(std::vector<std::uint8_t>(exif.begin(), exif.end()));
  return {found.mirror_x, found.mirror_y, found.transpose};
}

}  // namespace

void fuzz(const std::string& input) {
  const Turns whole = turns_of(input), cut = turns_of(input.substr(0, input.size() / 2));
  expect(cut == whole || cut == Turns{}, "a cut block gives the whole one's orientation, or none");
}

}  // namespace twinfuse::test

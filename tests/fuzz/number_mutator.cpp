// Half of the mutations of a text format change whole numbers, which libFuzzer's changes of bytes seldom do
// without breaking the text around them.
#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr const char* kDigits = "0123456789";
constexpr std::array kEdges{"0",
                            "1",
                            "-0",
                            "-1",
                            "0.5",
                            "1e300",
                            "1e-320",
                            "4096",
                            "1048576",
                            "2147483647",
                            "4294967296",
                            "9223372036854775807",
                            "18446744073709551615"};

void change_a_number(std::string& text, std::mt19937& random) {
  std::vector<std::size_t> starts;
  for (auto at = text.find_first_of(kDigits); at != std::string::npos;
       at = text.find_first_of(kDigits, text.find_first_not_of(kDigits, at))) {
    starts.push_back(at);
  }
  if (starts.empty()) return;
  const std::size_t start = starts[random() % starts.size()];
  const std::size_t length = text.find_first_not_of(kDigits, start) - start;
  const std::int64_t old = std::stoll(text.substr(start, std::min<std::size_t>(length, 18)));
  const std::array nearby{old - 1, old + 1, old / 2, old * 2};
  text.replace(start, length,
               random() % 3 == 0 ? kEdges[random() % kEdges.size()]
                                 : std::to_string(nearby[random() % nearby.size()]));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer chose the names.
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t room,
                                               unsigned seed) {
  std::mt19937 random(seed);
  if (random() % 2 == 0) return LLVMFuzzerMutate(data, size, room);
  std::string text(data, data + size);
  do {
    change_a_number(text, random);
  } while (random() % 2 == 0);
  return text.copy(reinterpret_cast<char*>(data), room);
}
// NOLINTEND(readability-identifier-naming)

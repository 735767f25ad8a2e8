// Times the trainer's loader on a folder of images, for loader.py.
#include "train_demo/data/loader.hpp"

#include <chrono>
#include <exception>
#include <fstream>
#include <iostream>
#include <string>

#include "train_demo/errors.hpp"

namespace {

// Not getrusage, whose peak starts at that of the parent process.
std::int64_t peak_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (std::int64_t kilobytes = 0; word == "VmHWM:" && status >> kilobytes) return kilobytes * 1024;
  }
  train::fail("/proc/self/status gives no peak of memory.");
}

void measure(const char* folder, int threads, int batch) {
  const train::Dataset data = train::open_dataset({.folder = folder, .image_size = 224});
  const auto& files = std::get<train::ImageFiles>(data.training);
  train::Loader loader(files, data.shape, threads);
  std::int64_t images = 0;
  const auto start = std::chrono::steady_clock::now();
  loader.start({.order = train::shuffled_order(files.count(), 0, 0),
                .batch = batch,
                .training = true,
                .augment = true});
  while (const std::int64_t count = loader.next().count()) images += count;
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  if (!loader.take_unreadable().empty()) train::fail("Some of the images cannot be read.");
  std::cout << R"({"images": )" << images << R"(, "seconds": )" << seconds.count() << R"(, "peak_bytes": )"
            << peak_bytes() << "}\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "Usage: twinfuse-bench-loader FOLDER THREADS BATCH\n";
    return 2;
  }
  try {
    measure(argv[1], std::stoi(argv[2]), std::stoi(argv[3]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

#include "train_demo/data/mnist.hpp"

#include "fixtures.hpp"

namespace train {
namespace {

class Mnist : public testing::Test {
 protected:
  Mnist() { folder.write_dataset(training, test); }

  auto reading(std::int64_t batch = 1) const {
    return [this, batch] { return read_mnist(folder.path(), batch); };
  }

  void replace_with_gz(const std::string& name, const std::string& bytes) const {
    std::filesystem::remove(folder.path() / name);
    folder.write(name + ".gz", bytes);
  }

  // The training images span several of the reader's buffers, also when compressed.
  Images training = random_images(300, {.height = 20, .width = 30}, 4, 1);
  Images test = random_images(7, {.height = 20, .width = 30}, 2, 2);
  TemporaryFolder folder;
};

TEST_F(Mnist, ReadsPlainFiles) {
  const Dataset data = reading(300)();
  EXPECT_EQ(data.classes, 4);
  EXPECT_EQ(data.training.shape.height, 20);
  EXPECT_EQ(data.training.shape.width, 30);
  EXPECT_EQ(data.training.pixels, training.pixels);
  EXPECT_EQ(data.training.labels, training.labels);
  EXPECT_EQ(data.test.pixels, test.pixels);
  EXPECT_EQ(data.test.labels, test.labels);
}

TEST_F(Mnist, ReadsGzippedFilesOfOneOrSeveralMembers) {
  const std::string images = images_file(training);
  replace_with_gz(kTrainImages, gzipped(images.substr(0, 10)) + gzipped(images.substr(10)));
  replace_with_gz(kTestLabels, gzipped(labels_file(test)));
  const Dataset data = reading()();
  EXPECT_EQ(data.training.pixels, training.pixels);
  EXPECT_EQ(data.test.labels, test.labels);
}

TEST_F(Mnist, RefusesWhatIsMissing) {
  EXPECT_THAT([&] { read_mnist(folder.path() / "absent", 1); }, is_refused("no data folder", "absent"));
  std::filesystem::remove(folder.path() / kTestLabels);
  EXPECT_THAT(reading(), is_refused("neither", kTestLabels + ".gz"));
  std::filesystem::create_directory(folder.path() / kTestLabels);
  EXPECT_THAT(reading(), is_refused("cannot be read", kTestLabels));
}

TEST_F(Mnist, RefusesACutPlainFile) {
  const std::string whole = images_file(training);
  for (const std::size_t size : std::vector<std::size_t>{0, 1, 3, 15, 16, whole.size() - 1}) {
    folder.write(kTrainImages, whole.substr(0, size));
    EXPECT_THAT(reading(), is_refused("cut short", kTrainImages)) << size;
  }
}

TEST_F(Mnist, RefusesAGzippedFileThatIsCutAnywhere) {
  const std::string whole = gzipped(labels_file(test));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    replace_with_gz(kTestLabels, whole.substr(0, size));
    EXPECT_THAT(reading(), is_refused("cut short", kTestLabels + ".gz")) << size;
  }
}

TEST_F(Mnist, RefusesACorruptGzippedFile) {
  std::string bytes = gzipped(images_file(training));
  bytes[bytes.size() / 2] ^= 1;
  replace_with_gz(kTrainImages, bytes);
  EXPECT_THAT(reading(), is_refused("corrupt", kTrainImages + ".gz"));
}

TEST_F(Mnist, RefusesTrailingBytes) {
  const std::string whole = labels_file(test);
  for (const std::string& bytes : {whole + "x", gzipped(whole + "x"), gzipped(whole) + "x"}) {
    folder.write(kTestLabels, bytes);
    EXPECT_THAT(reading(), is_refused("trailing bytes", kTestLabels));
  }
}

TEST_F(Mnist, RefusesAnotherFormat) {
  folder.write(kTrainImages, "<html>Not found</html>");
  EXPECT_THAT(reading(), is_refused("MNIST format", kTrainImages));
}

TEST_F(Mnist, RefusesSwappedFiles) {
  folder.write(kTrainLabels, labels_file(test));
  EXPECT_THAT(reading(), is_refused("300 images", "7 labels", kTrainImages, kTrainLabels));
  folder.write(kTrainImages, labels_file(training));
  EXPECT_THAT(reading(), is_refused("holds labels, not images", kTrainImages));
}

TEST_F(Mnist, RefusesAbsurdHeaders) {
  const std::vector<std::pair<std::vector<std::uint32_t>, std::string>> cases{
      {{0x803, 0, 28, 28}, "gives 0 images"},
      {{0x803, 0xffffffff, 28, 28}, "gives 4294967295 images"},
      {{0x803, 1, 0, 28}, "0x28"},
      {{0x803, 1, 65536, 65536}, "65536x65536"},
      {{0x803, 0x7fffffff, 4096, 4096}, "cut short"}};
  for (const auto& [words, cause] : cases) {
    for (const std::string& bytes : {header(words), gzipped(header(words))}) {
      folder.write(kTrainImages, bytes);
      EXPECT_THAT(reading(), is_refused(cause, kTrainImages));
    }
  }
}

TEST_F(Mnist, RefusesATestSetThatDoesNotFit) {
  test.labels.back() = 4;
  folder.write_dataset(training, test);
  EXPECT_THAT(reading(), is_refused("label 4", kTestLabels));
  folder.write_dataset(training, random_images(7, {.height = 30, .width = 20}, 2, 2));
  EXPECT_THAT(reading(), is_refused("30x20", "20x30", kTestImages));
}

TEST_F(Mnist, RefusesATrainingSetThatCannotBeTrainedOn) {
  EXPECT_THAT(reading(301), is_refused("batch of 301", kTrainImages));
  training.pixels.assign(training.pixels.size(), 9);
  folder.write_dataset(training, test);
  EXPECT_THAT(reading(), is_refused("All pixels", kTrainImages));
  training.labels.assign(training.labels.size(), 1);
  folder.write_dataset(training, test);
  EXPECT_THAT(reading(), is_refused("two classes", kTrainLabels));
}

}  // namespace
}  // namespace train

#include <array>

#include "fixtures.hpp"
#include "train_demo/data/dataset.hpp"

namespace train {
namespace {

class Mnist : public testing::Test {
 protected:
  Mnist() { folder.write_dataset(training, test); }

  auto reading() const {
    return [this] { return open_dataset({.folder = folder.path()}); };
  }

  void expect_both_splits(const std::filesystem::path& path) const {
    const Dataset data = open_dataset({.folder = path});
    EXPECT_EQ(std::get<Images>(data.training).pixels, training.pixels);
    EXPECT_EQ(std::get<Images>(data.training).labels, training.labels);
    EXPECT_EQ(std::get<Images>(data.test).pixels, test.pixels);
    EXPECT_EQ(std::get<Images>(data.test).labels, test.labels);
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
  expect_both_splits(folder.path());
  const Dataset data = reading()();
  EXPECT_THAT(data.classes, testing::ElementsAre("0", "1", "2", "3"));
  EXPECT_THAT(data.shape, testing::FieldsAre(20, 30, 1));
  EXPECT_THAT(data.description, testing::HasSubstr("MNIST-format"));
  // Those of uniform bytes.
  EXPECT_NEAR(data.normalization.mean[0], 127.5, 1);
  EXPECT_NEAR(1 / data.normalization.inverse_std[0], 73.9, 1);
}

TEST_F(Mnist, ReadsTheUsualSpellings) {
  const std::vector<std::array<std::string, 4>> spellings{
      {"train-images.idx3-ubyte", "train-labels.idx1-ubyte", "t10k-images.idx3-ubyte",
       "t10k-labels.idx1-ubyte"},
      {"TRAIN_IMAGES_IDX3_UBYTE", "train-labels.idx1-ubyte.gz", "test-images-idx3-ubyte", kTestLabels},
      {"emnist-digits-" + kTrainImages, "emnist-digits-" + kTrainLabels,
       "emnist-digits-test-images-idx3-ubyte", "emnist-digits-test-labels-idx1-ubyte"},
      {kTrainImages + "/" + kTrainImages, kTrainLabels + "/train-labels.idx1-ubyte",
       kTestImages + "/" + kTestImages, kTestLabels}};
  for (const auto& names : spellings) {
    for (const std::string subfolder : {"", "data/FashionMNIST/raw/"}) {
      SCOPED_TRACE(subfolder + names[0]);
      const TemporaryFolder other;
      other.write(subfolder + names[0], images_file(training));
      other.write(subfolder + names[1], labels_file(training));
      other.write(subfolder + names[2], images_file(test));
      other.write(subfolder + names[3], labels_file(test));
      other.write("__MACOSX/" + names[0], "stray");
      expect_both_splits(other.path());
      expect_both_splits(other.path() / "");
    }
  }
}

TEST_F(Mnist, PrefersAPlainFileToItsGzippedCopyAndTheFolderToItsSubfolders) {
  folder.write(kTrainImages + ".gz", "never read");
  folder.write("older/" + kTrainImages, "never read");
  expect_both_splits(folder.path());
}

TEST_F(Mnist, ReadsGzippedFilesOfOneOrSeveralMembers) {
  const std::string images = images_file(training);
  replace_with_gz(kTrainImages, gzipped(images.substr(0, 10)) + gzipped(images.substr(10)));
  replace_with_gz(kTestLabels, gzipped(labels_file(test)));
  expect_both_splits(folder.path());
}

TEST_F(Mnist, RefusesWhatIsMissing) {
  std::filesystem::remove(folder.path() / kTestLabels);
  EXPECT_THAT(reading(), is_refused(kTestImages, "has no " + kTestLabels));
  std::filesystem::create_symlink("absent", folder.path() / kTestLabels);
  EXPECT_THAT(reading(), is_refused("cannot be read", kTestLabels));
  std::filesystem::remove(folder.path() / kTrainImages);
  EXPECT_THAT(reading(), is_refused(kTrainLabels, "has no " + kTrainImages));
  std::filesystem::remove(folder.path() / kTrainLabels);
  EXPECT_THAT(reading(), is_refused("is for testing", kTrainImages));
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
      {{0x803, 257, 4096, 4096}, "the limit is 4294967296"},
      {{0x803, 256, 4096, 4096}, "cut short"}};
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
  training.pixels.assign(training.pixels.size(), 9);
  folder.write_dataset(training, test);
  EXPECT_THAT(reading(), is_refused("All pixels", kTrainImages));
  training.labels.assign(training.labels.size(), 1);
  folder.write_dataset(training, test);
  EXPECT_THAT(reading(), is_refused("two classes", kTrainLabels));
}

}  // namespace
}  // namespace train

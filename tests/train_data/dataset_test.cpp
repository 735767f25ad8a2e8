#include "train_demo/data/dataset.hpp"

#include <algorithm>

#include "fixtures.hpp"
#include "train_demo/data/held_out.hpp"
#include "train_demo/data/names.hpp"

namespace train {
namespace {

TEST(OpenDataset, NamesWhatItCannotUse) {
  const std::string png = png_file(patterns(1, 0));
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{}, "holds no MNIST-format files"},
      {{"cifar-10-python.tar.gz", "cifar-10-batches-py/data_batch_1"}, "Python version of CIFAR"},
      {{"cifar-100-python/meta"}, "Python version of CIFAR"},
      {{"photos.ZIP"}, "'photos.ZIP' is an archive"},
      {{"train.csv"}, "write its images out"},
      {{"MNIST/raw/" + kTrainImages, "KMNIST/raw/" + kTrainImages}, "several data sets"},
      {{"emnist-digits-" + kTrainImages, "emnist-letters-" + kTrainImages}, "several data sets"},
      {{kTrainImages, "data_batch_1.bin"}, "several data sets"},
      {{"raw/" + kTrainImages, "a/1.png", "b/1.png"}, "holds both"},
      {{"test_batch.bin"}, "has no data_batch_1.bin"},
      {{"1.png", "2.png"}, "have no classes"},
      {{"cats/1.png"}, "two classes"},
      {{"a/1.png", "b/1.png"}, "none to test on"},
      {{"train/1.png", "test/1.png"}, "no training folder"},
      {{"bus/1.png", "train/steam/1.png", "train/diesel/1.png"}, "may be the training split"},
      {{"train/a/1.png", "train/b/1.png", "train2/a/1.png", "train2/b/1.png"}, "several training folders"},
      {{"train/a/1.png", "train/b/1.png", "val/a/1.png", "val/c/1.png"},
       "val/c' is a class that has no images"},
      {{"a/1.jpg", "b/1.jpg"}, "it is neither JPEG nor PNG"}};
  for (const auto& [files, cause] : cases) {
    const TemporaryFolder folder;
    for (const std::string& file : files) folder.write(file, file.ends_with(".png") ? png : "other");
    EXPECT_THAT([&] { open_dataset({.folder = folder.path()}); }, is_refused(cause, folder.path().string()));
  }
}

TEST(OpenDataset, RefusesBadOptions) {
  const TemporaryFolder folder;
  folder.write("all.tar", "");
  folder.write("notes", "");
  EXPECT_THAT([&] { open_dataset({.folder = folder.path() / "absent"}); }, is_refused("no data folder"));
  EXPECT_THAT([&] { open_dataset({.folder = folder.path() / "all.tar"}); }, is_refused("unpack it"));
  EXPECT_THAT([&] { open_dataset({.folder = folder.path() / "notes"}); }, is_refused("give the folder"));
  EXPECT_THAT([&] { open_dataset({.folder = folder.path(), .image_size = 4097}); }, is_refused("4096"));
  EXPECT_THAT([&] { open_dataset({.folder = folder.path(), .channels = 2}); }, is_refused("1 or 3"));
}

TEST(OpenDataset, HoldsOutImagesWithTheirLabelsByTheSeed) {
  const Images all = patterns(100, 1);
  const TemporaryFolder folder;
  folder.write(kTrainImages, images_file(all));
  folder.write(kTrainLabels, labels_file(all));
  const Dataset data = open_dataset({.folder = folder.path(), .seed = 5});
  const std::vector<bool> chosen = held_out(all.labels, 5, {});
  std::int64_t seen[2] = {};
  for (std::int64_t i = 0; i < all.count(); ++i) {
    const Images found = one_of(std::get<Images>(chosen[i] ? data.test : data.training), seen[chosen[i]]++);
    EXPECT_EQ(found.pixels, one_of(all, i).pixels);
    EXPECT_EQ(found.labels[0], all.labels[i]);
  }
  EXPECT_EQ(count_of(data.training), seen[0]);
  EXPECT_EQ(count_of(data.test), seen[1]);
  EXPECT_EQ(open_dataset({.folder = folder.path(), .seed = 5}).fingerprint, data.fingerprint);
  EXPECT_NE(open_dataset({.folder = folder.path(), .seed = 6}).fingerprint, data.fingerprint);
}

TEST(OpenDataset, TurnsGreyIntoColour) {
  const Images grey = patterns(10, 1);
  const TemporaryFolder folder;
  folder.write_dataset(grey, grey);
  const Dataset data = open_dataset({.folder = folder.path(), .channels = 3});
  EXPECT_EQ(data.shape.channels, 3);
  const std::vector<std::uint8_t>& pixels = std::get<Images>(data.test).pixels;
  ASSERT_EQ(pixels.size(), 3 * grey.pixels.size());
  for (std::size_t i = 0; i < pixels.size(); ++i) ASSERT_EQ(pixels[i], grey.pixels[i / 3]);
  EXPECT_EQ(data.normalization.mean[2], measure_normalization(grey).mean[0]);
}

TEST(HeldOut, TakesATenthOfEachClassAndNeverAllOfOne) {
  std::vector<std::int32_t> labels(59, 0);
  labels.insert(labels.end(), {1, 1, 3});
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const std::vector<bool> chosen = held_out(labels, seed, {});
    EXPECT_EQ(std::count(chosen.begin(), chosen.begin() + 59, true), 5);
    EXPECT_NE(chosen[59], chosen[60]);
    EXPECT_FALSE(chosen[61]);
  }
}

TEST(Printable, KeepsUtf8AndEscapesTheRest) {
  EXPECT_EQ(printable("crème 猫 🐈"), "crème 猫 🐈");
  EXPECT_EQ(printable("caf\xe9\n"), R"(caf\xe9\x0a)");
  EXPECT_EQ(printable("\xc0\x80\xed\xa0\x80\xf4\x90\x80\x80"), R"(\xc0\x80\xed\xa0\x80\xf4\x90\x80\x80)");
}

}  // namespace
}  // namespace train

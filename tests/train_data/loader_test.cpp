#include "train_demo/data/loader.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <set>

#include "fixtures.hpp"
#include "train_demo/data/file_index.hpp"

namespace train {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;

Images rest_of(Loader& loader) {
  Images all;
  for (const Images* batch = &loader.next(); batch->count() > 0; batch = &loader.next()) {
    all.shape = batch->shape;
    all.pixels.insert(all.pixels.end(), batch->pixels.begin(), batch->pixels.end());
    all.labels.insert(all.labels.end(), batch->labels.begin(), batch->labels.end());
  }
  return all;
}

class Loading : public testing::Test {
 protected:
  static constexpr int kCount = 50;

  Loading() {
    std::ranges::sort(images.labels);  // So that the files are in the order of the images.
    folder.write_pngs("train", images);
    folder.write_pngs("val", one_of(images, 0));
    files = std::get<ImageFiles>(open_dataset({.folder = folder.path()}).training);
  }

  Images load(const Pass& pass, int threads = 3) const {
    Loader loader(files, images.shape, threads);
    loader.start(pass);
    return rest_of(loader);
  }

  std::filesystem::path emptied(int file) const {
    std::filesystem::resize_file(files.index().path(file), 0);
    return files.index().path(file);
  }

  Images images = random_images(kCount, {12, 12, 3}, 4, 1);
  TemporaryFolder folder;
  ImageFiles files{nullptr};
};

TEST_F(Loading, GivesTheImagesInOrderAndInBatches) {
  Loader loader(files, images.shape, 4);
  EXPECT_EQ(loader.next().count(), 0);
  const std::vector<std::int32_t> order = shuffled_order(kCount, 1, 0);
  loader.start({.order = order, .batch = 3});
  for (int first = 0; first < kCount; first += 3) {
    const Images& batch = loader.next();
    ASSERT_EQ(batch.count(), std::min(3, kCount - first));
    for (int slot = 0; slot < batch.count(); ++slot) {
      EXPECT_EQ(one_of(batch, slot).pixels, one_of(images, order[first + slot]).pixels);
      EXPECT_EQ(batch.labels[slot], images.labels[order[first + slot]]);
    }
  }
  EXPECT_EQ(loader.next().count(), 0);
  EXPECT_EQ(loader.next().count(), 0);
  EXPECT_THAT(loader.take_unreadable(), IsEmpty());
}

TEST_F(Loading, AugmentsByFileSeedAndEpochAlone) {
  Pass pass{.order = shuffled_order(kCount, 1, 0), .batch = 4, .training = true, .augment = true, .seed = 7};
  const Images whole = load(pass, 1);
  EXPECT_EQ(load(pass, 8).pixels, whole.pixels);
  pass.order = {pass.order[33]};
  EXPECT_EQ(load(pass).pixels, one_of(whole, 33).pixels);
  pass.epoch = 1;
  EXPECT_NE(load(pass).pixels, one_of(whole, 33).pixels);
  pass.epoch = 0;
  pass.seed = 8;
  EXPECT_NE(load(pass).pixels, one_of(whole, 33).pixels);
}

TEST_F(Loading, DropsAnUnfinishedPass) {
  Loader loader(files, images.shape, 4);
  for (int round = 0; round < kCount; ++round) {
    loader.start({.order = shuffled_order(kCount, 1, round), .batch = 1 + round % 7});
    if (round % 2 == 0) loader.next();
    loader.start({.order = {round}, .batch = 2});
    ASSERT_EQ(rest_of(loader).pixels, one_of(images, round).pixels);
  }
  loader.start({.order = shuffled_order(kCount, 1, 0), .batch = 5});  // Left to the destructor.
}

TEST_F(Loading, ListsAnUnreadableFileOnceWithItsBatch) {
  const std::filesystem::path first = emptied(0);
  Loader loader(files, images.shape, 3);
  loader.start({.order = {5, 0, 0}, .batch = 1, .training = true});
  loader.next();
  EXPECT_THAT(loader.take_unreadable(), IsEmpty());
  loader.next();
  EXPECT_THAT(loader.take_unreadable(), ElementsAre(FieldsAre(first, "it is empty")));
  loader.next();
  EXPECT_THAT(loader.take_unreadable(), IsEmpty());
}

TEST_F(Loading, PutsManyFilesInPlaceOfARunOfUnreadableOnes) {
  constexpr int kUnreadable = 20;
  Pass pass{.batch = 3, .training = true};
  for (int file = 0; file < kUnreadable; ++file) {
    emptied(file);
    pass.order.push_back(file);
  }
  const Images all = load(pass);
  std::set<int> stand_ins;
  for (int slot = 0; slot < kUnreadable; ++slot) {
    int file = kUnreadable;
    while (file < kCount && one_of(images, file).pixels != one_of(all, slot).pixels) ++file;
    ASSERT_LT(file, kCount);
    EXPECT_EQ(all.labels[slot], images.labels[file]);
    stand_ins.insert(file);
  }
  EXPECT_GT(stand_ins.size(), kUnreadable / 2);
}

TEST_F(Loading, LeavesAnUnreadableTestImageBlackAndUnlabelled) {
  emptied(3);
  const Images batch = load({.order = {2, 3}, .batch = 2});
  EXPECT_THAT(batch.labels, ElementsAre(images.labels[2], kNoLabel));
  EXPECT_THAT(one_of(batch, 1).pixels, testing::Each(0));
}

TEST_F(Loading, RefusesToTrainOnceNoFileCanBeRead) {
  std::filesystem::remove_all(folder.path() / "train");
  EXPECT_THAT(
      [&] {
        load({.order = {0, 1, 2}, .batch = 2, .training = true});
      },
      is_refused("No image in", "No such file"));
}

TEST_F(Loading, LeavesTheStopSignalsToTheCallingThread) {
  constexpr std::uint64_t kStopBits = 1U << (SIGINT - 1) | 1U << (SIGTERM - 1);
  Loader loader(files, images.shape, 1);
  loader.start({.order = {0}, .batch = 1});
  loader.next();  // Until a thread runs, it blocks every signal.
  int threads = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string word;
    while (status && word != "SigBlk:") status >> word;
    std::uint64_t blocked = 0;
    if (!(status >> std::hex >> blocked)) GTEST_SKIP() << "This kernel shows no signal masks.";
    EXPECT_EQ(blocked & kStopBits, task.path().filename() == std::to_string(gettid()) ? 0 : kStopBits);
    ++threads;
  }
  EXPECT_GE(threads, 2);
}

TEST_F(Loading, RejectsAnImpossiblePass) {
  EXPECT_THROW(load({.order = {kCount}, .batch = 1}), std::runtime_error);
  EXPECT_THROW(load({.order = {0}, .batch = 0}), std::runtime_error);
}

}  // namespace
}  // namespace train

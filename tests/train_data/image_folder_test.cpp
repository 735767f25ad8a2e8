#include "fixtures.hpp"
#include "train_demo/data/file_index.hpp"
#include "train_demo/data/limits.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

class ImageFolder : public testing::Test {
 protected:
  void add(const std::vector<std::string>& names, const ImageShape& shape = {6, 9, 1}) const {
    for (const std::string& name : names) folder.write(name, png_file(random_images(1, shape, 2, 0)));
  }

  Dataset open(std::uint64_t seed = 0) const { return open_dataset({.folder = folder.path(), .seed = seed}); }

  // As "LABEL PATH".
  std::vector<std::string> files(const Split& split) const {
    const ImageFiles::Index& index = std::get<ImageFiles>(split).index();
    std::vector<std::string> lines(index.count());
    for (std::int64_t i = 0; i < index.count(); ++i) {
      lines[i] = text(index.labels[i], " ", index.path(i).lexically_relative(folder.path()).string());
    }
    return lines;
  }

  TemporaryFolder folder;
};

TEST_F(ImageFolder, TakesImagesOfAnyNameAndNoStrays) {
  add({"train/Zebra/A B.PNG", "train/Zebra/deep/er/wrong.jpg", "train/ant/bare", "train/ant/x.dat",
       "train/caf\xe9/\xff.png", "train/été/1.png", "val/ant/1.png", "train/loose.png", "train/ant/._x.jpg",
       "train/ant/.thumbnails/1.png", "train/.ipynb_checkpoints/1.png", "train/__MACOSX/ant/1.png"});
  for (const char* name :
       {"ant/.DS_Store", "ant/Thumbs.db", "ant/notes.txt", "ant/bad.webp", "logs/run.txt"}) {
    folder.write(text("train/", name), "other");
  }
  const Dataset data = open();
  EXPECT_THAT(data.classes, ElementsAre("Zebra", "ant", "caf\\xe9", "été"));
  EXPECT_THAT(
      files(data.training),
      ElementsAre("0 train/Zebra/A B.PNG", "0 train/Zebra/deep/er/wrong.jpg", "1 train/ant/bad.webp",
                  "1 train/ant/bare", "1 train/ant/x.dat", "2 train/caf\xe9/\xff.png", "3 train/été/1.png"));
  EXPECT_THAT(files(data.test), ElementsAre("1 val/ant/1.png"));
  EXPECT_THAT(data.description, HasSubstr("not a class: 'logs'"));
}

TEST_F(ImageFolder, FollowsLinksButNotInCircles) {
  add({"train/a/1.png", "val/a/1.png", ".store/b/1.png"});
  fs::create_symlink("../.store/b", folder.path() / "train/b");
  fs::create_symlink("../../train", folder.path() / ".store/b/back");
  fs::create_symlink("../..", folder.path() / "train/a/up");
  fs::create_symlink("1.png", folder.path() / "train/a/2.png");
  fs::create_symlink("absent", folder.path() / "train/a/3.png");
  fs::create_symlink("self", folder.path() / "train/a/self");
  EXPECT_THAT(files(open().training),
              ElementsAre("0 train/a/1.png", "0 train/a/2.png", "0 train/a/3.png", "1 train/b/1.png"));
}

TEST_F(ImageFolder, FindsSplitsUnderTheirUsualNames) {
  for (const auto& [training, test] :
       std::vector<std::pair<std::string, std::string>>{{"train", "valid"},
                                                        {"Training", "Validation"},
                                                        {"all/train", "all/test"},
                                                        {"seg_train/seg_train", "seg_test/seg_test"}}) {
    add({training + "/a/1.png", training + "/b/1.png", test + "/a/1.png", test + "/b/1.png"});
    const Dataset data = open();
    EXPECT_THAT(files(data.training),
                ElementsAre("0 " + training + "/a/1.png", "1 " + training + "/b/1.png"));
    EXPECT_THAT(files(data.test), ElementsAre("0 " + test + "/a/1.png", "1 " + test + "/b/1.png"));
    fs::remove_all(folder.path());
  }
}

TEST_F(ImageFolder, PrefersValidationToTestAndNeedsLabelsInEither) {
  add({"train/a/1.png", "train/a/2.png", "train/b/1.png", "test/images/1.png"});
  EXPECT_THAT(files(open().test), ElementsAre(HasSubstr("0 train/a/")));
  EXPECT_THAT(open().description, HasSubstr("not used: 'test'"));
  add({"test/a/1.png", "val/b/1.png"});
  EXPECT_THAT(files(open().test), ElementsAre("1 val/b/1.png"));
}

TEST_F(ImageFolder, TakesATrainAmongVehiclesForAClass) {
  add({"bus/1.png", "bus/2.png", "test tube/1.png", "train/1.png"});
  EXPECT_THAT(open().classes, ElementsAre("bus", "test tube", "train"));
}

TEST_F(ImageFolder, HoldsOutFilesByTheSeed) {
  for (int i = 0; i < 40; ++i) add({text(i % 2, "/", i, ".png")});
  const std::vector<std::string> test = files(open(1).test);
  EXPECT_THAT(test, ElementsAre(HasSubstr("0 0/"), HasSubstr("0 0/"), HasSubstr("1 1/"), HasSubstr("1 1/")));
  EXPECT_THAT(files(open(1).training),
              testing::AllOf(testing::SizeIs(36), testing::Each(testing::Not(testing::AnyOfArray(test)))));
  EXPECT_NE(files(open(2).test), test);
  EXPECT_NE(open(2).fingerprint, open(1).fingerprint);
}

TEST_F(ImageFolder, KeepsOneSmallSize) {
  add({"a/1.png", "a/2.png", "b/1.png"});
  EXPECT_THAT(open().shape, FieldsAre(6, 9, 3));
  EXPECT_FLOAT_EQ(open().normalization.mean[2], 0.406F * 255);
  EXPECT_THAT(open_dataset({.folder = folder.path(), .image_size = 32, .channels = 1}).shape,
              FieldsAre(32, 32, 1));
  add({"b/1.png"}, {9, 6, 1});
  EXPECT_THAT(open().shape, FieldsAre(224, 224, 3));
  add({"a/1.png", "a/2.png", "b/1.png"}, {6, 225, 1});
  EXPECT_THAT(open().shape, FieldsAre(224, 224, 3));
}

TEST_F(ImageFolder, HasAFingerprintOfItsFilesAndNotOfItsPlace) {
  add({"here/a/1.png", "here/a/2.png", "here/b/1.png"});
  const std::uint64_t first = open_dataset({.folder = folder.path() / "here"}).fingerprint;
  fs::rename(folder.path() / "here", folder.path() / "there");
  EXPECT_EQ(open().fingerprint, first);
  add({"there/b/1.png"}, {6, 9, 3});
  EXPECT_NE(open().fingerprint, first);
}

TEST_F(ImageFolder, RefusesAClassWithNoReadableImage) {
  add({"a/1.png", "a/2.png", "c/1.png"});
  for (const char* name : {"b/1.webp", "b/2.webp"}) folder.write(name, "other");
  EXPECT_THAT([&] { open(); }, is_refused("the class 'b'", "2.webp"));
  add({"b/3.png"});
  EXPECT_THAT(open().classes, ElementsAre("a", "b", "c"));
}

TEST_F(ImageFolder, RefusesFoldersNestedTooDeep) {
  std::string deep = "a/";
  for (int i = 0; i <= kMaxFolderDepth; ++i) deep += "d/";
  add({"a/1.png", "b/1.png", deep + "1.png"});
  EXPECT_THAT([&] { open(); }, is_refused("32 folders deep"));
}

}  // namespace
}  // namespace train

#include "train_demo/data/cifar.hpp"

#include "fixtures.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

using testing::HasSubstr;

constexpr ImageShape kShape{.height = 32, .width = 32, .channels = 3};

std::string records(const Images& images, Cifar kind) {
  std::string bytes;
  for (std::int64_t i = 0; i < images.count(); ++i) {
    if (kind == Cifar::k100) bytes += static_cast<char>(images.labels[i] / 5);
    bytes += static_cast<char>(images.labels[i]);
    for (int c = 0; c < 3; ++c) {
      for (int at = 0; at < 1024; ++at) bytes += static_cast<char>(images.pixels[(i * 1024 + at) * 3 + c]);
    }
  }
  return bytes;
}

std::string names(int count, const char* line_end) {
  std::string lines;
  for (int i = 0; i < count; ++i) lines += text("kind ", i, line_end);
  return lines;
}

TEST(Cifar, JoinsTheBatchesOfCifar10) {
  const Images training = random_images(5, kShape, 10, 1);
  const Images test = random_images(3, kShape, 10, 2);
  const TemporaryFolder folder;
  for (int i = 0; i < 5; ++i) {
    folder.write(text("batches-bin/data_batch_", i + 1, ".bin"), records(one_of(training, i), Cifar::k10));
  }
  folder.write("batches-bin/test_batch.bin", records(test, Cifar::k10));
  const Dataset data = open_dataset({.folder = folder.path()});
  EXPECT_EQ(std::get<Images>(data.training).pixels, training.pixels);
  EXPECT_EQ(std::get<Images>(data.training).labels, training.labels);
  EXPECT_EQ(std::get<Images>(data.test).pixels, test.pixels);
  EXPECT_THAT(data.shape, testing::FieldsAre(32, 32, 3));
  EXPECT_EQ(data.classes.back(), "9");

  std::filesystem::remove(folder.path() / "batches-bin/data_batch_3.bin");
  EXPECT_THAT(open_dataset({.folder = folder.path()}).description, HasSubstr("only 4 of the 5"));
}

TEST(Cifar, TakesTheFineLabelsOfCifar100) {
  const Images images = random_images(6, kShape, 100, 1);
  const TemporaryFolder folder;
  folder.write("train.bin", records(images, Cifar::k100));
  folder.write("test.bin", records(one_of(images, 2), Cifar::k100));
  folder.write("fine_label_names.txt", names(100, "\n"));
  const Dataset data = open_dataset({.folder = folder.path()});
  EXPECT_EQ(std::get<Images>(data.training).pixels, images.pixels);
  EXPECT_EQ(std::get<Images>(data.training).labels, images.labels);
  EXPECT_THAT(std::get<Images>(data.test).labels, testing::ElementsAre(images.labels[2]));
  EXPECT_EQ(data.classes.at(99), "kind 99");
}

TEST(Cifar, RefusesABadFile) {
  const TemporaryFolder folder;
  const auto reading = [&] { read_cifar_file(folder.path() / "file", Cifar::k10); };
  const std::string whole = records(random_images(2, kShape, 10, 1), Cifar::k10);
  for (const auto& [bytes, cause] :
       std::vector<std::pair<std::string, std::string>>{{"", "empty"},
                                                        {whole.substr(1), "cut short"},
                                                        {gzipped(whole), "gzipped"},
                                                        {whole + std::string(3073, '\n'), "Record 3"}}) {
    folder.write("file", bytes);
    EXPECT_THAT(reading, is_refused(cause, "file'"));
  }
  std::filesystem::resize_file(folder.path() / "file", std::uintmax_t{3073} * 1'400'000);
  EXPECT_THAT(reading, is_refused("the limit is 4294967296"));
}

TEST(Cifar, ReadsClassNamesAsEditorsSaveThem) {
  const TemporaryFolder folder;
  const auto reading = [&] { return read_class_names(folder.path() / "names", Cifar::k10); };
  for (const std::string& lines :
       {names(10, "\n") + "\n", "\xef\xbb\xbf" + names(10, " \r\n"), names(10, "\r")}) {
    folder.write("names", lines);
    EXPECT_EQ(reading().at(0), "kind 0");
    EXPECT_EQ(reading().at(9), "kind 9");
  }
  folder.write("names", names(11, "\n"));
  EXPECT_THAT(reading, is_refused("11 names"));
  folder.write("names", std::string("\xff\xfek\0", 4));
  EXPECT_THAT(reading, is_refused("UTF-8"));
  folder.write("names", gzipped(std::string(1 << 20, 'a')));
  EXPECT_THAT(reading, is_refused("limit of 65536"));
}

}  // namespace
}  // namespace train

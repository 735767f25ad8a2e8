// --init, --evaluate and --predict, on image folders.
#include "train_demo/saving/saved_model.hpp"

#include "program.hpp"
#include "support/gpu.hpp"
#include "train_demo/saving/shrink_filters.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

// As another library would save a ResNet-8 with torchvision's stem.
twinfuse::TensorFile foreign_weights(const std::string& prefix = "") {
  twinfuse::TensorFile file;
  for (const auto& info : build_network(find_model("resnet8"), {224, 224, 3}, 5).parameters()) {
    std::vector<double> values(twinfuse::element_count(info.shape));
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = 0.05 * std::sin(i) + (info.trainable() ? 0 : 1);
    file.tensors[prefix + info.name] =
        twinfuse::HostTensor::from_values(values, info.shape, twinfuse::DType::kF16);
  }
  return file;
}

class SavedModels : public Program {
 protected:
  SavedModels() {
    images.write_pngs("train", patterns(200, 1));
    images.write_pngs("val", patterns(50, 2));
  }

  Outcome train_on_images(const Arguments& more) const {
    return train(Arguments{"--data", images.path()} + more);
  }

  std::string save(const twinfuse::TensorFile& file) const {
    twinfuse::write_tensor_file(runs.path() / "weights.safetensors", file);
    return runs.path() / "weights.safetensors";
  }

  void expect_to_learn_and_predict(const std::string& backend) const {
    images.write("train/1/cut.png", png_file(patterns(1, 0)).substr(0, 60));
    images.write("val/2/empty.JPG", "");
    images.write("val/2/Thumbs.db", "stray");
    for (const char* split : {"train", "val"})
      fs::rename(images.path() / split / "2", images.path() / split / "é \"<b>");
    const Outcome trained = train_on_images({out("run"), "--epochs=4", backend});
    ASSERT_EQ(trained.status, 0) << trained.err;
    EXPECT_GT(trained.json()["test_accuracy"].get<double>(), 0.9);
    EXPECT_EQ(trained.json()["skipped_images"], 2);
    EXPECT_THAT(trained.err,
                AllOf(HasSubstr("cut.png"), HasSubstr("empty.JPG"), HasSubstr("were skipped: 2.")));

    // The second has no split of its own, so all of it is tested.
    for (const Arguments& data : {Arguments{}, {"--data", images.path() / "val"}}) {
      const Outcome tested = run(Arguments{out("run"), "--evaluate", "--json", backend} + data);
      ASSERT_EQ(tested.status, 0) << tested.err;
      EXPECT_EQ(tested.json()["test_accuracy"], trained.json()["test_accuracy"]);
      EXPECT_EQ(tested.json()["images"], 50);
    }

    const Images unseen = patterns(5, 3);
    const Arguments classes{"0", "1", "é \"<b>"};
    Arguments predict{"--init",     runs.path() / "run/model.safetensors", backend, "--batch=2", "--predict",
                      "missing.png"};
    for (int i = 0; i < unseen.count(); ++i) {
      runs.write(std::to_string(i) + ".png", png_file(unseen, i));
      predict.push_back(runs.path() / (std::to_string(i) + ".png"));
    }
    const Outcome predicted = run(predict + Arguments{"--json"});
    EXPECT_EQ(predicted.status, 2);
    EXPECT_THAT(predicted.err, HasSubstr("missing.png"));
    const Json predictions = predicted.json()["predictions"];
    for (int i = 0; i < unseen.count(); ++i)
      EXPECT_EQ(predictions[i + 1]["top"][0]["class"], classes[unseen.labels[i]]);
    EXPECT_THAT(run(predict).out, HasSubstr("4.png: " + classes[unseen.labels[4]] + " "));
  }

  // A class is renamed, so the head is new.
  void expect_to_learn_frozen(const std::string& backend) const {
    ASSERT_EQ(train_on_images({out("run"), "--epochs=4"}).status, 0);
    for (const char* split : {"train", "val"})
      fs::rename(images.path() / split / "0", images.path() / split / "3");
    const Outcome tuned =
        train_on_images({"--init", runs.path() / "run", "--freeze-bn", "--epochs=4", backend});
    ASSERT_EQ(tuned.status, 0) << tuned.err;
    EXPECT_GT(tuned.json()["test_accuracy"].get<double>(), 0.9);
  }

  TemporaryFolder images;
};

TEST_F(SavedModels, LearnFromAFolderThenEvaluateAndPredict) {
  expect_to_learn_and_predict("--backend=reference");
}

TEST_F(SavedModels, OnTheGpuLearnFromAFolderThenEvaluateAndPredict) {
  TWINFUSE_NEED_GPU();
  expect_to_learn_and_predict("--backend=auto");
}

TEST_F(SavedModels, EvaluateFindsTheRunsOwnSplitAndMatchesClassesByName) {
  const Outcome trained = train({out("run"), "--data", images.path() / "train", "--seed=4", "--epochs=4"});
  const Json own = run({out("run"), "--evaluate", "--json", "--backend=reference"}).json();
  EXPECT_EQ(own["test_accuracy"], trained.json()["test_accuracy"]);
  EXPECT_LT(own["images"].get<int>(), 25);
  runs.write("other.ini", "seed = 1");
  const Arguments same_folder{out("run"), "--evaluate", "--data", images.path() / "val/../train"};
  EXPECT_EQ(train(same_folder + Arguments{"--image-size=20", "--config", runs.path() / "other.ini"})
                .json()["images"],
            own["images"]);
  images.write("train/0/new.png", png_file(patterns(1, 0)));
  EXPECT_THAT(train(same_folder).err, HasSubstr("have changed since the run"));

  const Arguments evaluate{out("run"), "--evaluate", "--data", images.path() / "val"};
  fs::remove_all(images.path() / "val/0");
  EXPECT_GT(train(evaluate).json()["test_accuracy"].get<double>(), 0.9);
  fs::rename(images.path() / "val/1", images.path() / "val/cat");
  EXPECT_THAT(train(evaluate).err, HasSubstr("the class 'cat', but the model knows only 0, 1 and 2"));
}

TEST_F(SavedModels, InitKeepsTheFilesStemAndWeightsUnderANewHead) {
  const twinfuse::TensorFile weights = foreign_weights();
  const Arguments tune{"--init", save(foreign_weights("module.")), "--lr=1e-20", "--max-steps=2"};
  const Outcome frozen = train(tune + Arguments{out("frozen"), "--freeze-bn"});
  ASSERT_EQ(frozen.status, 0) << frozen.err;
  const twinfuse::TensorFile tuned = checkpoint("frozen");
  EXPECT_EQ(tuned.tensors.at("conv1.weight").shape, (twinfuse::Shape{16, 3, 7, 7}));
  EXPECT_EQ(tuned.tensors.at("fc.weight").shape, (twinfuse::Shape{3, 64}));
  EXPECT_LT(distance(weights, tuned, "conv"), 1e-12);
  EXPECT_EQ(distance(weights, tuned, "running"), 0);
  EXPECT_NEAR(Json::parse(tuned.metadata.at("twinfuse.inputs"))["mean"][0].get<double>(), 0.485 * 255, 1e-3);

  ASSERT_EQ(train({out("frozen"), "--resume", "--max-steps=4"}).status, 0);
  EXPECT_EQ(distance(weights, checkpoint("frozen"), "running"), 0);
  ASSERT_EQ(train(tune + Arguments{out("free")}).status, 0);
  EXPECT_GT(distance(weights, checkpoint("free"), "running"), 0.1);
}

TEST_F(SavedModels, InitShortensLongFiltersUnlessBnIsFrozen) {
  twinfuse::TensorFile file = foreign_weights();
  const std::string name = "layer2.0.downsample.0.weight";  // 32 filters of 16; a new one has length 1.
  std::vector<double> weights(512, 0.125);
  std::fill_n(weights.begin(), 16, -2);
  file.tensors[name] = twinfuse::HostTensor::from_values(weights, {32, 16, 1, 1}, twinfuse::DType::kF16);
  const Arguments tune{"--init", save(file), "--lr=1e-20", "--max-steps=1"};
  ASSERT_EQ(train(tune + Arguments{out("frozen"), "--freeze-bn"}).status, 0);
  EXPECT_EQ(checkpoint("frozen").tensors.at(name).values(), weights);

  EXPECT_THAT(train(tune + Arguments{out("free")}).err, HasSubstr("1 long filters are scaled down"));
  std::fill_n(weights.begin(), 16, -0.25);
  EXPECT_EQ(checkpoint("free").tensors.at(name).values(), weights);
}

TEST_F(SavedModels, ShortenedFiltersGiveTheSameLogits) {
  twinfuse::TensorFile file = foreign_weights();
  for (auto& [name, tensor] : file.tensors) {
    const double factor = name.ends_with("running_var") ? 100 : tensor.shape.size() == 4 ? 10 : 1;
    std::vector<double> values = tensor.values();
    for (double& value : values) value *= factor;
    tensor = twinfuse::HostTensor::from_values(values, tensor.shape, twinfuse::DType::kF32);
  }
  images.write("one.png", png_file(patterns(1, 0)));
  const auto logits = [&]() -> std::vector<double> {
    const Arguments predict{"--init", save(file), "--backend=reference", "--image-size=32", "--json"};
    return run(predict + Arguments{"--predict", images.path() / "one.png"})
        .json()["predictions"][0]["logits"];
  };
  const std::vector<double> before = logits();
  ASSERT_EQ(before.size(), 5);
  EXPECT_EQ(shrink_filters(file.tensors), 3 * 16 + 3 * 32 + 3 * 64);
  EXPECT_THAT(logits(), testing::Pointwise(testing::DoubleNear(1e-6), before));
}

TEST_F(SavedModels, InitKeepsOurOwnImageSizeAndTheHeadOfTheSameClasses) {
  ASSERT_EQ(train_on_images({out("run"), "--image-size=10", "--max-steps=3"}).status, 0);
  EXPECT_THAT(runs.read("run/model.safetensors"), testing::Not(HasSubstr(images.path())));
  EXPECT_THAT(train_on_images({out("run"), "--resume", "--image-size=12"}).err, HasSubstr("its image size"));
  const Arguments tune{"--init", runs.path() / "run", "--lr=1e-20", "--max-steps=1"};
  ASSERT_EQ(train_on_images(tune + Arguments{out("same")}).status, 0);
  EXPECT_EQ(Json::parse(checkpoint("same").metadata.at("twinfuse.inputs"))["width"], 10);
  const twinfuse::TensorFile source = twinfuse::read_tensor_file(runs.path() / "run/model.safetensors");
  EXPECT_LT(distance(source, checkpoint("same"), "fc."), 1e-12);

  for (const char* split : {"train", "val"})
    fs::rename(images.path() / split / "2", images.path() / split / "cat");
  ASSERT_EQ(train_on_images(tune + Arguments{out("other")}).status, 0);
  EXPECT_GT(distance(source, checkpoint("other"), "fc."), 0.01);
}

TEST_F(SavedModels, LearnWithFrozenBn) { expect_to_learn_frozen("--backend=reference"); }

TEST_F(SavedModels, OnTheGpuLearnWithFrozenBn) {
  TWINFUSE_NEED_GPU();
  expect_to_learn_frozen("--backend=auto");
}

// The weights stand still, so statistics and losses depend on the batches alone. Gradients would also depend
// on the side of zero that a ReLU's input rounds to.
TEST_F(SavedModels, OnTheGpuStreamTheSameBatchesAsOnTheCpu) {
  TWINFUSE_NEED_GPU();
  const Arguments flags{"--dtype=f32", "--no-tf32", "--no-tune", "--lr=1e-20", "--epochs=2"};
  ASSERT_EQ(train_on_images(flags + Arguments{out("cpu"), "--augment"}).status, 0);
  ASSERT_EQ(train_on_images(flags + Arguments{out("gpu"), "--augment", "--backend=auto"}).status, 0);
  ASSERT_EQ(train_on_images(flags + Arguments{out("uncropped")}).status, 0);
  EXPECT_LT(distance(checkpoint("cpu"), checkpoint("gpu"), "running"), 1e-5);
  const std::vector<Json> on_cpu = metrics("cpu"), on_gpu = metrics("gpu");
  ASSERT_EQ(on_gpu.size(), on_cpu.size());
  for (std::size_t i = 0; i < on_cpu.size(); ++i)
    EXPECT_NEAR(on_gpu[i]["loss"].get<double>(), on_cpu[i]["loss"].get<double>(), 1e-4) << i;
  EXPECT_GT(distance(checkpoint("cpu"), checkpoint("uncropped"), "running"), 1e-2);
}

TEST_F(SavedModels, WeightsThatAreNotFiniteAreRefused) {
  const auto with = [&](const std::string& name, double value) {
    twinfuse::TensorFile file = foreign_weights();
    file.tensors["fc.weight"] =
        twinfuse::HostTensor::from_values(std::vector(192, 1.0), {3, 64}, twinfuse::DType::kF32);
    file.tensors["fc.bias"] =
        twinfuse::HostTensor::from_values(std::vector(3, 0.0), {3}, twinfuse::DType::kF32);
    twinfuse::HostTensor& tensor = file.tensors.at(name);
    tensor = twinfuse::HostTensor::from_values(std::vector(tensor.values().size(), value), tensor.shape,
                                               twinfuse::DType::kF32);
    return Arguments{"--init", save(file), "--image-size=16"};
  };
  images.write("one.png", png_file(patterns(1, 0)));
  const Arguments evaluate{"--evaluate"};
  EXPECT_EQ(train_on_images(with("bn1.bias", 1) + evaluate).status, 0);
  for (const auto& [name, value] :
       {std::pair<std::string, double>{"bn1.bias", NAN}, {"bn1.running_var", INFINITY}}) {
    const Outcome tested = train_on_images(with(name, value) + evaluate),
                  trained = train_on_images(with(name, value));
    EXPECT_EQ(tested.status, 1);
    EXPECT_EQ(trained.status, 2);
    EXPECT_THAT(tested.err, HasSubstr(name));
    EXPECT_THAT(trained.err, HasSubstr(name));
    const Outcome predicted = run(with(name, value) + Arguments{"--predict", images.path() / "one.png"});
    EXPECT_EQ(predicted.status, 1);
    EXPECT_THAT(predicted.err, HasSubstr(name));
  }
  const Outcome overflowed = train_on_images(with("bn1.bias", 1e6) + evaluate + Arguments{"--dtype=f16"});
  EXPECT_EQ(overflowed.status, 1);
  EXPECT_THAT(overflowed.err, HasSubstr("outputs are not finite"));
}

TEST_F(SavedModels, InitLooksThroughAWrapperAndPastAnotherHead) {
  const twinfuse::TensorFile plain = foreign_weights();
  for (const std::string prefix : {"model.", "backbone.", "module.encoder.body."}) {
    SCOPED_TRACE(prefix);
    twinfuse::TensorFile file = foreign_weights(prefix);
    EXPECT_EQ(read_saved_model(save(file)).architecture.classes.size(), 5);
    file.tensors["head.1.weight"] = plain.tensors.at("fc.weight");
    const SavedModel wrapped = read_saved_model(save(file));
    EXPECT_EQ(wrapped.tensors.at("conv1.weight").bytes, plain.tensors.at("conv1.weight").bytes);
    EXPECT_TRUE(wrapped.architecture.classes.empty());
  }
  for (const auto& [name, shape] : std::vector<std::pair<std::string, twinfuse::Shape>>{
           {"fc.weight", {5, 128}}, {"fc.weight", {5, 64, 1, 1}}, {"layer_norm.weight", {64}}}) {
    twinfuse::TensorFile file = plain;
    file.tensors[name] = twinfuse::HostTensor::from_values(std::vector(twinfuse::element_count(shape), 1.0),
                                                           shape, twinfuse::DType::kF32);
    EXPECT_THAT(read_saved_model(save(file)).unused, testing::Contains(name));
    EXPECT_THAT(train_on_images({"--init", save(file), "--evaluate"}).err, HasSubstr(name));
  }
  twinfuse::TensorFile file = plain;
  for (const std::string part : {"weight", "bias"}) {
    file.tensors["fc.1." + part] = file.tensors.at("fc." + part);
    file.tensors.erase("fc." + part);
  }
  const Outcome tuned = train({"--init", save(file), "--max-steps=1"});
  EXPECT_EQ(tuned.status, 0);
  EXPECT_THAT(tuned.err, AllOf(HasSubstr("fc.1.bias and fc.1.weight"), HasSubstr("with a new head")));
}

TEST_F(SavedModels, InitSaysWhatAnotherKindOfFileIs) {
  const std::vector<std::array<std::string, 3>> files{
      {"model_best.pth.tar", std::string("PK\3\4\0\0\10\10", 8) + std::string(99, 'x'), "['state_dict']"},
      {"old.pth.tar", "\x80\2\x8a\nl\xfc\x9c" + std::string(99, 'x'), "PyTorch's own format"},
      {"oldest.pth", "././@PaxHeader" + std::string(499, '\0'), "PyTorch's own format"},
      {"lfs.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
       "git lfs pull"},
      {"lfs.pth", "version https://git-lfs.github.com/spec/v1\r\n", "git lfs pull"},
      {"page.safetensors", "<!DOCTYPE html>\n<html></html>", "web page"}};
  for (const auto& [name, contents, remedy] : files) {
    runs.write(name, contents);
    EXPECT_THAT([path = runs.path() / name] { read_saved_model(path); }, is_refused(name, remedy));
  }
  twinfuse::TensorFile two = foreign_weights("model."), transformers;
  two.tensors.merge(foreign_weights("ema.").tensors);
  EXPECT_THAT([&] { read_saved_model(save(two)); }, is_refused("'ema.' and 'model.'"));
  transformers.tensors["resnet.embedder.embedder.convolution.weight"] = two.tensors.at("ema.conv1.weight");
  EXPECT_THAT([&] { read_saved_model(save(transformers)); }, is_refused("Hugging Face", "timm"));
}

TEST_F(SavedModels, TrainingNamesItsClassesAndSplitsThatItTookForThem) {
  const Outcome usual = train_on_images({"--max-steps=1"});
  EXPECT_THAT(usual.err, AllOf(HasSubstr("Classes: 0, 1 and 2."), testing::Not(HasSubstr("Warning"))));
  fs::rename(images.path() / "train", images.path() / "TrainSet");
  fs::rename(images.path() / "val", images.path() / "TestSet");
  const Outcome odd = train_on_images({"--max-steps=1"});
  EXPECT_EQ(odd.status, 0);
  EXPECT_THAT(
      odd.err,
      HasSubstr("Warning: The classes TestSet and TrainSet all hold the same subfolders, 0, 1 and 2."));
  fs::remove_all(images.path() / "TestSet/2");
  EXPECT_THAT(train_on_images({"--max-steps=1"}).err, HasSubstr("the same subfolders, 0 and 1."));
}

TEST_F(SavedModels, ALinkThatLeadsNowhereIsNamed) {
  fs::create_directory_symlink("/no/such/disk", images.path() / "train/v1.cats");
  const Outcome as_class = train_on_images({"--max-steps=1"});
  EXPECT_EQ(as_class.status, 0);
  EXPECT_THAT(as_class.err, AllOf(HasSubstr("lead nowhere"), HasSubstr("train/v1.cats")));
  fs::remove_all(images.path() / "val");
  fs::create_directory_symlink("/no/such/disk", images.path() / "val");
  EXPECT_THAT(train_on_images({"--max-steps=1"}).err, AllOf(HasSubstr("lead nowhere"), HasSubstr("/val'")));
  fs::remove_all(images.path() / "train");
  const Outcome nothing_left = train_on_images({});
  EXPECT_EQ(nothing_left.status, 2);
  EXPECT_THAT(nothing_left.err, AllOf(HasSubstr("lead nowhere"), HasSubstr("/val'")));
}

TEST_F(SavedModels, InitRefusesWhatItWouldMisread) {
  const auto reading = [&](const auto& change) {
    twinfuse::TensorFile file = foreign_weights();
    change(file.tensors);
    return [path = save(file)] { read_saved_model(path); };
  };
  EXPECT_THAT(reading([](auto& all) { all.erase("layer2.0.bn1.bias"); }),
              is_refused("resnet8, also has layer2.0.bn1.bias"));
  EXPECT_THAT(reading([](auto& all) { all["layer1.0.se.weight"] = all["fc.bias"]; }),
              is_refused("has no layer1.0.se.weight"));
  EXPECT_THAT(reading([](auto& all) { all["bn1.bias"] = all["fc.bias"]; }),
              is_refused("bn1.bias as [16], not [5]"));
  EXPECT_THAT(reading([](auto& all) { all.erase("conv1.weight"); }), is_refused("no conv1.weight"));
  runs.write("weights.pth", "PK\3\4 and so on");
  EXPECT_THAT(train({"--init", runs.path() / "weights.pth"}).err, HasSubstr("save_file(torch.load("));
  EXPECT_THAT(train({"--freeze-bn"}).err, HasSubstr("--freeze-bn needs --init"));
}

}  // namespace
}  // namespace train

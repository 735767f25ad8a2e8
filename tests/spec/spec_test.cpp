#include "twinfuse/spec.hpp"

#include <gmock/gmock.h>

#include "base/text.hpp"
#include "network/shapes.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsSupersetOf;

Shape output_of(const Spec& spec) {
  return core::output_shape(spec.layer.network(), core::input_shape(spec.layer.network(), spec.input));
}

template <class Kind>
std::vector<Kind> all(const Spec& spec, std::size_t block = 0) {
  return spec.layer.network().all<Kind>(spec.layer.network().blocks().at(block));
}

std::string error_of(const std::string& text) {
  try {
    return "accepted as " + to_string(parse_spec(text));
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument) << text;
    return error.what();
  }
}

TEST(SpecText, ReadsEveryKeyOfConvBn) {
  const Spec spec = parse_spec(
      "convbn n=2 c=6 h=11 w=13 k=4 r=3 s=2 stride=2,3 pad=0,1,2,3 dilation=1,2 groups=2 act=relu residual=1 "
      "mode=frozen eps=1e-7 momentum=0.25 dtype=bf16 tf32=0");
  const core::Geometry g = all<core::Conv>(spec).at(0).window;
  const BnOptions bn = all<core::BatchNormalize>(spec).at(0).options;
  EXPECT_THAT(spec.layer.parameters().at(0).shape, ElementsAre(4, 3, 3, 2));
  EXPECT_THAT((Shape{g.stride_h, g.stride_w, g.dilation_h, g.dilation_w}), ElementsAre(2, 3, 1, 2));
  EXPECT_THAT((Shape{g.pad_top, g.pad_bottom, g.pad_left, g.pad_right}), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(output_of(spec), ElementsAre(2, 5, 6, 4));
  EXPECT_TRUE(all<core::Activate>(spec).size() == 1 && spec.layer.network().has_residual());
  EXPECT_EQ(bn.mode, Mode::kFrozen);
  EXPECT_EQ(bn.eps, 1e-7);
  EXPECT_EQ(bn.momentum, 0.25);
  EXPECT_EQ(spec.input.dtype, DType::kBF16);
  EXPECT_FALSE(spec.tf32);
}

TEST(SpecText, FillsInDefaults) {
  const auto full = [](const char* text) { return to_string(parse_spec(text)); };
  EXPECT_EQ(full("convbn n=2 c=3 h=4 w=5 k=6 r=1"),
            "convbn n=2 c=3 h=4 w=5 k=6 r=1 stride=1 pad=0 act=none dtype=f32");
  EXPECT_EQ(full("basic n=2 c=3 h=4 w=5"), "basic n=2 c=3 h=4 w=5 k=3 stride=1 dtype=f32");
  EXPECT_EQ(full("bottleneck n=2 c=3 h=4 w=5 width=2"),
            "bottleneck n=2 c=3 h=4 w=5 width=2 k=8 stride=1 dtype=f32");
  EXPECT_EQ(full("linear n=2 c=3 k=4"), "linear n=2 c=3 h=1 w=1 k=4 dtype=f32");
  EXPECT_EQ(parse_spec("linear n=2 c=3 k=4").layer.parameters().at(1).name, "bias");
}

std::vector<std::string> parameters_of(const Spec& spec) {
  std::vector<std::string> all;
  for (const ParameterInfo& each : spec.layer.parameters())
    all.push_back(each.name + core::shape_text(each.shape));
  return all;
}

TEST(SpecText, ReadsConvBiasBiasAndLayerNorm) {
  const Spec conv = parse_spec(
      "convbias n=2 c=6 h=11 w=13 k=4 r=3 s=2 stride=2,3 pad=0,1,2,3 dilation=1,2 groups=2 act=relu "
      "residual=1");
  EXPECT_THAT(parameters_of(conv), ElementsAre("conv.weight[4, 3, 3, 2]", "conv.bias[4]"));
  EXPECT_THAT(output_of(conv), ElementsAre(2, 5, 6, 4));
  EXPECT_TRUE(all<core::Activate>(conv).size() == 1 && conv.layer.network().has_residual());

  const Spec bias = parse_spec("bias n=1 c=3 h=8 w=8 act=relu");
  EXPECT_THAT(parameters_of(bias), ElementsAre("bias[3]"));
  EXPECT_EQ(all<core::Activate>(bias).size(), 1U);

  const Spec norm = parse_spec("layernorm n=5 c=7");
  EXPECT_THAT(parameters_of(norm), ElementsAre("weight[7]", "bias[7]"));
  EXPECT_THAT(output_of(norm), ElementsAre(5, 1, 1, 7));
  EXPECT_FALSE(core::has_backward(parse_spec("layernorm n=5 c=7 mode=eval").layer.network()));
}

TEST(SpecText, ShapesTheConvolutionsOfABlock) {
  const Spec basic = parse_spec("basic n=2 c=4 h=8 w=8 k=6 r=1 s=5 dilation=2 groups=2 bias=1");
  EXPECT_THAT(parameters_of(basic),
              IsSupersetOf({"conv1.weight[6, 2, 1, 5]", "conv2.weight[6, 3, 1, 5]", "conv2.bias[6]",
                            "downsample.0.weight[6, 4, 1, 1]", "downsample.0.bias[6]"}));
  EXPECT_THAT(output_of(basic), ElementsAre(2, 8, 8, 6));
  EXPECT_THAT(
      parameters_of(parse_spec("bottleneck n=2 c=8 h=8 w=8 width=4 r=5 groups=4")),
      IsSupersetOf({"conv1.weight[4, 8, 1, 1]", "conv2.weight[4, 1, 5, 5]", "conv3.weight[16, 4, 1, 1]"}));
}

TEST(SpecText, KeepsEveryKeyThatIsNotADefault) {
  for (const char* text : {
           "convbias n=2 c=6 h=9 w=9 k=4 r=1 s=7 pad=0,3 groups=2 act=relu residual=1 alpha1=0.5 alpha2=-2",
           "convbn n=2 c=6 h=9 w=9 k=4 r=3 bias=1",
           "basic n=2 c=4 h=8 w=8 r=2 s=3 pad=1,0,2,2 dilation=1,2 groups=4 bias=1",
           "bottleneck n=2 c=4 h=8 w=8 width=6 stride=2,1 r=5 dilation=2 groups=3 bias=1",
           "bias n=2 c=4 h=8 w=8 act=relu",
           "layernorm n=2 c=4 h=3 w=2 eps=0.001 mode=eval",
       }) {
    const std::string printed = to_string(parse_spec(text));
    std::istringstream words(text);
    for (std::string word; words >> word;) EXPECT_THAT(printed, HasSubstr(word + " "));
    EXPECT_EQ(to_string(parse_spec(printed)), printed);
  }
}

TEST(SpecText, TwoPaddingsAreHeightAndWidth) {
  EXPECT_THAT(output_of(parse_spec("convbn n=1 c=1 h=8 w=8 k=1 r=1 pad=1,3")), ElementsAre(1, 10, 14, 1));
}

TEST(SpecText, PrintsWhatItReads) {
  for (const char* text : {
           "convbn n=2 c=6 h=9 w=9 k=4 r=1 s=7 stride=2,1 pad=0,3 dilation=2,1 groups=2 act=relu dtype=f16",
           "convbn n=0 c=6 h=9 w=9 k=4 r=3 stride=1 pad=0,1,1,1 act=none mode=eval dtype=f32 tf32=0",
           "basic n=2 c=4 h=8 w=8 k=8 stride=2 mode=train,frozen,eval dtype=bf16",
           "bottleneck n=2 c=4 h=8 w=8 width=3 k=4 stride=1 eps=0.001 momentum=0.30000000000000004 dtype=f64",
           "batchnorm n=2 c=4 h=8 w=8 act=relu residual=1 momentum=0 dtype=f32",
           "maxpool n=2 c=4 h=8 w=8 r=3 s=2 stride=2 pad=1 dtype=f16; avgpool; linear k=3 bias=0",
       }) {
    EXPECT_EQ(to_string(parse_spec(text)), text);
  }
}

TEST(SpecText, PrintsNestedSequencesWithMixedOptions) {
  Sequential stage, net;
  stage.add(BasicBlock({.in_channels = 4, .stride = 2, .bn = {.eps = 1e-3}}));
  net.add("pool", MaxPool({})).add("stage", stage).add("", BatchNorm({.channels = 4}));
  const std::string text =
      to_string({net.with_mode(Mode::kFrozen, "stage.0.downsample"), {.n = 2, .h = 8, .w = 8}});
  EXPECT_EQ(text,
            "maxpool n=2 c=4 h=8 w=8 r=2 stride=2 pad=0 dtype=f32; "
            "basic k=4 stride=2 mode=train,train,frozen eps=0.001; batchnorm act=none");
  EXPECT_EQ(all<core::BatchNormalize>(parse_spec(text), 1).at(2).options.mode, Mode::kFrozen);
}

TEST(SpecText, StatesTheStrideThatAMaxPoolTakesFromItsKernel) {
  const auto printed = [](const MaxPoolOptions& options) {
    return to_string({MaxPool(options), {.n = 1, .h = 8, .w = 8}});
  };
  EXPECT_THAT(printed({.channels = 1, .kernel = {3, 2}}), testing::HasSubstr("stride=3,2 "));
  EXPECT_THAT(printed({.channels = 1, .kernel = 3, .stride = 1}), testing::HasSubstr("stride=1 "));
  EXPECT_THROW(printed({.channels = 1, .stride = {0, 1}}), Error);
  EXPECT_THAT(to_string(parse_spec("maxpool n=1 c=1 h=8 w=8 r=2")), testing::HasSubstr("stride=1 "));
  EXPECT_THROW(parse_spec("maxpool n=1 c=1 h=8 w=8 r=2 stride=0"), Error);
}

TEST(SpecText, LaterMembersInferTheirInput) {
  const Spec spec =
      parse_spec("basic n=2 c=4 h=8 w=8 k=6 stride=2; avgpool n=2 c=6 h=4; linear k=5 dtype=f16");
  EXPECT_THAT(output_of(spec), ElementsAre(2, 1, 1, 5));
  EXPECT_EQ(spec.layer.parameters().front().name, "0.conv1.weight");
  EXPECT_EQ(spec.layer.parameters().back().name, "2.bias");
  EXPECT_EQ(spec.input.dtype, DType::kF16);
}

TEST(SpecText, AcceptsPastedText) {
  for (const char* text : {
           "\ufeffconvbn\tn=2\u00a0c=3\r\nh=4 w=5 k=6 r=3 pad=1,2 act=relu;\r\n",
           "ConvBN N=2 C=3 H=4 W=5 K=6 R=3 PAD=1,2 ACT=ReLU DTYPE=F32",
           "  convbn n = 2, c = 3,h=4, w=5 \\\n  k=6 r=3 pad=1, 2, act=relu residual=false ; ",
       }) {
    const Spec spec = parse_spec(text);
    EXPECT_EQ(to_string(spec), "convbn n=2 c=3 h=4 w=5 k=6 r=3 stride=1 pad=1,2 act=relu dtype=f32");
    EXPECT_EQ(spec.layer.parameters().front().name, "conv.weight");
  }
}

TEST(SpecLimits, Length) {
  std::string text = "avgpool n=1 c=1 h=1 w=1";
  text.resize(4'194'304, ' ');
  EXPECT_THAT(error_of(text), HasSubstr("accepted"));
  EXPECT_THAT(error_of(text + " "), HasSubstr("4194305 bytes, over the limit of 4194304"));
}

TEST(SpecLimits, Layers) {
  std::string text = "avgpool n=1 c=1 h=1 w=1";
  for (int i = 1; i < 1024; ++i) text += "; avgpool";
  EXPECT_EQ(parse_spec(text).layer.network().blocks().size(), 1024U);
  EXPECT_THAT(error_of(text + "; avgpool"), HasSubstr("1025 layers, over the limit of 1024"));
}

TEST(SpecLimits, Sizes) {
  const std::string conv = "convbias n=1 c=1 h=4096 w=1 k=1 s=1 ";
  // The text before the number, its largest value, and how the limit is named.
  const std::vector<std::tuple<std::string, std::int64_t, std::string>> cases{
      {"avgpool c=1 h=1 w=1 n=", 2'147'483'647, "limit of 2^31 - 1 elements"},
      {"linear c=1 k=2 n=", 1'073'741'823, "limit of 2^31 - 1 elements"},
      {"linear n=1 c=65536 k=", 32'767, "limit of 2^31 - 1 elements"},
      {"bias n=1 h=1 w=1 c=", 1'048'576, "to 1048576"},
      {"linear n=1 c=1 k=", 1'048'576, "to 1048576"},
      {conv + "r=", 4096, "to 4096"},
      {conv + "r=1 stride=", 4096, "to 4096"},
      {conv + "r=1 dilation=", 4096, "to 4096"},
      {conv + "r=1 pad=", 4096, "to 4096"},
      {"maxpool n=1 c=1 h=300 w=1 s=1 r=", 256, "at most 256"},
  };
  for (const auto& [text, largest, limit] : cases) {
    EXPECT_THAT(error_of(text + std::to_string(largest)), HasSubstr("accepted")) << text;
    EXPECT_THAT(error_of(text + std::to_string(largest + 1)), HasSubstr(limit)) << text;
  }
}

TEST(SpecText, NamesTheCauseOfEachError) {
  const std::string basic = "basic n=2 c=4 h=8 w=8 ", conv = "convbn n=2 c=4 h=8 w=8 k=4 ";
  const std::vector<std::pair<std::string, std::string>> cases{
      {" ; ", "empty"},
      {"conv n=1", "'conv' is unknown; a spec starts with one of convbn, basic,"},
      {basic + "act=relu", "'act' is unknown for basic, which takes n, c, h, w, k, r, s, stride,"},
      {basic + "c=4", "c is given twice"},
      {basic + "k= stride=2", "k has no value"},
      {basic + "relu", "Expected key=value at 'relu'"},
      {basic + "\navgpool", "put a ';' between layers"},
      {"basic n=2 c=4 h=8", "w is missing"},
      {conv, "r is missing"},
      {basic + "k=4.5", "'4.5', which is not a whole number"},
      {basic + "k=\u22124", R"('\xe2\x88\x924')"},
      {basic + "k=0", "k is 0; it must be at least 1"},
      {basic + "k=1,024", "takes one value"},
      {basic + "k=99999999999999999999", "out of range"},
      {basic + "stride=4294967297", "out of range"},
      {basic + "eps=1e999", "out of range"},
      {basic + "eps=nan", "eps is nan"},
      {basic + "momentum=0,1", "takes one value"},
      {basic + "mode=test", "train, frozen, eval"},
      {basic + "mode=train,eval,eval", "one for each batch norm (2 here)"},
      {basic + "dtype=int8", "'int8' is unknown"},
      {basic + "dtype=\xff\x01", R"('\xff\x01' is unknown)"},
      {basic + "dtype=" + std::string(9999, 'f'), "ff...' is unknown"},
      {basic + "tf32=2", "tf32 is '2'"},
      {conv + "r=3 pad=1,1,1", "top,bottom,left,right"},
      {conv + "r=3 groups=3", "must divide"},
      {basic + "groups=3", "must divide"},
      {"convbias n=2 c=4 h=8 w=8 k=4 r=1 alpha1=inf", "alpha1"},
      {"convbias n=2 c=4 h=8 w=8 k=4 r=1 mode=eval", "'mode' is unknown for convbias"},
      {"layernorm n=2 c=4 eps=0", "eps is 0"},
      {"layernorm n=2 c=4 momentum=0.1", "'momentum' is unknown for layernorm"},
      {conv + "r=9", "does not fit"},
      {"batchnorm n=1 c=4 h=1 w=1", "one value per channel"},
      {"avgpool n=65536 c=64 h=64 w=64", "2^31"},
      {"avgpool n=9223372036854775807 c=64 h=64 w=64", "2^31"},
      {basic + "k=8; batchnorm c=4",
       "member 1 of the sequence, counting from 0: The key c is 4, but the layer"},
      {basic + "dtype=f16; avgpool dtype=f32", "dtype differs"},
      {basic + "; batchnorm residual=1", "takes a residual"},
  };
  for (const auto& [text, cause] : cases) EXPECT_THAT(error_of(text), HasSubstr(cause)) << text;
}

}  // namespace
}  // namespace twinfuse

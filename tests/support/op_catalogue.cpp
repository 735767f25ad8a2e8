#include "support/op_catalogue.hpp"

#include <array>
#include <map>

#include "base/text.hpp"
#include "network/partition.hpp"
#include "network/shapes.hpp"
#include "ops/decompose.hpp"
#include "passes/fusions.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::test {
namespace {

void add(const core::Program& program, std::map<std::string, core::Op>& ops) {
  for (const core::Step& step : program.steps) {
    if (!ops.emplace(core::describe(step.op), step.op).second) continue;
    if (const auto parts = core::decompose(step.op)) add(*parts, ops);
  }
}

// As it is, with the fusions within its members, with all, and with those that come second to another.
void add_with_fusions(const layers::Lowered& lowered, std::map<std::string, core::Op>& ops) {
  add(lowered.program, ops);
  for (const auto& [across, declined] : std::vector<std::pair<bool, std::string>>{
           {false, ""}, {true, ""}, {true, "its gradient applied by the data gradient"}}) {
    layers::Lowered fused = lowered;
    layers::fuse(fused, across ? layers::Reach::kAll : layers::Reach::kNone,
                 [&, rule = declined](const layers::Fusion& fusion) {
                   // It runs as it is where the next fusion loses.
                   for (const core::Op& op : fusion.fused) ops.emplace(core::describe(op), op);
                   return fusion.rule != rule;
                 });
    add(fused.program, ops);
  }
}

std::string between_norms(const char* input, DType dtype, const char* act, const char* conv) {
  return core::text("network ", input, " dtype=", to_string(dtype),
                    "; batchnorm name=a; activation act=", act, "; conv name=b ", conv, "; batchnorm name=c");
}

}  // namespace

std::vector<layers::Forms> gram_forms(const core::Network& network, const layers::Settings& settings) {
  constexpr std::size_t kLastNorm = 2;
  std::vector<layers::Forms> forms = layers::plain_forms(network, settings);
  for (layers::Forms& each : forms) {
    std::vector<int> values = each.values();
    if (values.size() <= kLastNorm) continue;
    values[kLastNorm] = static_cast<int>(layers::Form::kGram);
    each.set_values(values);
  }
  return forms;
}

std::vector<core::Op> ops_of(const std::vector<std::string>& specs) {
  std::map<std::string, core::Op> ops;
  for (std::size_t i = 0; i < 2 * specs.size(); ++i) {
    const Spec spec = parse_spec(specs[i / 2]);
    const core::Network network = core::partitioned(spec.layer.network());
    const Shape input = core::input_shape(network, spec.input);
    const bool mixed = i % 2 == 0, takes_images = input.back() <= 4;
    const layers::Settings settings{.dtype = spec.input.dtype,
                                    .tf32 = spec.tf32 && spec.input.dtype == DType::kF32,
                                    .backward = core::has_backward(network),
                                    .input_gradient = !(mixed && takes_images),
                                    .mixed = mixed};
    std::vector<layers::Forms> forms = layers::plain_forms(network, settings);
    for (const auto& each : {forms, gram_forms(network, settings)})
      add_with_fusions(layers::lower(network, input, settings, each), ops);
    if (forms.size() != 1) continue;
    // No op depends on more than two knobs.
    for (int round = 0; round < 2; ++round) {
      for (const layers::Forms& from : std::vector(forms)) {
        for (std::size_t knob = 0; knob < from.knob_count(); ++knob) {
          for (const layers::Forms& variant : from.variants(knob)) forms.push_back(variant);
        }
      }
    }
    for (const layers::Forms& each : forms)
      add_with_fusions(layers::lower(network, input, settings, {each}), ops);
  }
  std::vector<core::Op> result;
  result.reserve(ops.size());
  for (const auto& entry : ops) result.push_back(entry.second);
  return result;
}

std::vector<std::string> specs_of_every_kind(int channels, DType dtype) {
  const std::string input = core::text(" n=3 h=9 w=7 c=", channels, " dtype=", to_string(dtype));
  const std::string k = core::text(" k=", channels), width = core::text(" width=", channels);
  return {"basic" + input + k,
          "basic" + input + k + " mode=frozen bias=1",
          "basic" + input + k + " mode=eval",
          "bottleneck" + input + k + width + " stride=2",
          "batchnorm" + input + " residual=1",
          "convbn" + input + k + " r=1 bias=1",
          "convbias" + input + k + " r=3 pad=1 act=relu residual=1 alpha1=0.5 alpha2=-2",
          "bias" + input + " act=relu",
          "layernorm" + input,
          "layernorm" + input + " mode=eval",
          "batchnorm" + input + " residual=1 mode=frozen",
          "maxpool" + input + " r=3 stride=2 pad=1; avgpool; linear k=10",
          "convbn" + input + k + " r=3 pad=1 act=relu; maxpool r=3 stride=2 pad=1",
          "convbn" + input + k + " r=1 act=relu; basic" + k + "; basic" + k + "; convbn r=1" + k,
          "bottleneck" + input + k + width + " stride=2; bottleneck" + k + width + "; bottleneck" + k +
              width + " stride=2"};
}

std::vector<std::string> specs_of_every_activation(int channels, DType dtype) {
  std::vector<std::string> specs;
  for (const std::string_view name : std::span(core::kActivationNames).subspan(2)) {
    const std::string input = core::text(" n=3 h=9 w=7 c=", channels, " dtype=", to_string(dtype)),
                      act = core::text(" act=", name);
    const std::string conv = core::text(" k=", channels, " r=1");
    specs.push_back(core::text("network", input, "; batchnorm name=a; activation", act, "; conv name=b", conv,
                               "; activation", act));
    specs.push_back(core::text("convbias", input, conv, act, "; batchnorm mode=eval"));
  }
  return specs;
}

std::vector<std::string> specs_of_every_node(int channels, DType dtype) {
  const std::string start =
      core::text("network n=3 h=19 w=14 c=", channels, " dtype=", to_string(dtype), "; ");
  const std::string k = core::text(" k=", channels), mask = "input name=m c=1 size=1 gradient=0; ";
  std::vector<std::string> specs{
      mask + "batchnorm name=a in=x; activation act=relu; conv name=b r=1" + k +
          "; batchnorm name=c; multiply in=c,m; add in=@6,x; activation act=relu",
      mask + "batchnorm name=a in=x affine=0; activation name=b act=silu; multiply name=c in=b,m; add in=c,x",
      "batchnorm name=a running=0; scale name=b; add in=b,x; activation act=gelu",
      "avgpool name=a; multiply name=b in=x,a; add in=b,x; activation act=relu",
      "batchnorm name=a; avgpool; multiply in=a,@2; add in=@3,x; activation act=relu",
      "batchnorm name=a; activation name=b act=silu; avgpool name=c; multiply in=b,c",
      "batchnorm name=a; activation name=b act=relu; avgpool name=c; multiply in=b,c",
      "batchnorm name=a; activation act=relu; conv name=b r=1" + k +
          "; batchnorm name=c; avgpool name=d; multiply name=e in=c,d; batchnorm name=f in=x; add in=f,e; "
          "activation act=relu",
      "conv name=a r=1" + k + "; add in=a,x; batchnorm name=b",
      "avgpool; conv name=a k=6 r=1 bias=1; activation act=silu; conv name=b r=1 bias=1" + k +
          "; activation name=c act=sigmoid; multiply in=x,c",
      "batchnorm name=a mode=frozen; activation name=b act=relu; avgpool name=c; multiply in=b,c",
      "batchnorm name=a; activation act=relu; conv name=b r=1" + k + "; add in=b,x",
      "input name=a c=1 size=1; multiply name=b in=x,a; multiply in=b,x; scale name=c",
      "add in=x,x alpha=-0.5; activation act=relu6",
      "batchnorm name=a; activation name=b act=relu; upsample name=c size=19,14; concat name=d in=b,c; "
      "batchnorm name=e; slice name=f" +
          k + "; slice in=e" + k + core::text(" first=", channels) + "; batchnorm name=g; add in=f,g",
      "concat name=a in=x,x; slice first=1 k=2",
      "batchnorm name=a; concat name=b in=x,a; batchnorm name=c; batchnorm name=d in=b; add in=c,d",
      "maxpool r=3 stride=2 pad=1 ceil=1; maxpool r=2 dilation=2; maxpool r=2 stride=2",
      "maxpool r=3 s=2 stride=2 pad=0,1; maxpool r=1 s=3 stride=2",
      "meanpool r=3 stride=2 pad=1; meanpool r=3 pad=1 count_pad=0",
      "pad pad=1,0,0,0; meanpool r=2 stride=2",
      "meanpool r=2 stride=2 ceil=1; meanpool r=2 divisor=3",
      "upsample scale=2 method=bilinear; upsample size=23,41 method=bilinear corners=1",
      "upsample scale=2,3; pad pad=0,1,2,3",
      "convtranspose name=a r=3 stride=2 pad=1 output_pad=1 bias=1" + k,
      core::text("shuffle groups=", channels % 4 == 0   ? 4
                                    : channels % 5 == 0 ? 5
                                                        : 1)};
  for (std::string& spec : specs) spec.insert(0, start);
  return specs;
}

std::vector<std::string> specs_of_narrow_convolutions(DType dtype) {
  std::vector<std::string> specs;
  for (const auto& [input, act, conv] : std::vector<std::array<const char*, 3>>{
           {"n=3 h=9 w=7 c=8", "relu", "k=8 r=3 pad=1 groups=8"},
           {"n=2 h=45 w=51 c=136", "relu6", "k=136 r=3 pad=1 groups=136"},
           {"n=5 h=15 w=14 c=96", "silu", "k=96 r=5 pad=2 stride=2 groups=96"},
           {"n=2 h=12 w=13 c=40", "hardswish", "k=40 r=7 pad=3 groups=40"},
           {"n=2 h=21 w=18 c=16", "relu", "k=32 r=3 stride=2 pad=0,1,0,1 groups=16"},
           {"n=2 h=21 w=18 c=16", "silu", "k=16 r=3 stride=2 pad=0,1,0,1 groups=16"},
           {"n=3 h=22 w=31 c=24", "relu", "k=24 r=3 stride=2 pad=1 groups=24"},
           {"n=90 h=14 w=15 c=272", "silu", "k=272 r=5 pad=2 groups=272"},
           {"n=2 h=12 w=9 c=8", "relu6", "k=8 r=5 stride=2 pad=1,2,1,2 groups=8"},
           {"n=37 h=7 w=7 c=128", "relu", "k=128 r=3 pad=1 groups=32"},
           {"n=3 h=17 w=29 c=48", "silu", "k=48 r=3 pad=1 groups=3"},
           // Groups of 16 that fill blocks of two slabs, and that nearly do.
           {"n=19 h=14 w=29 c=192", "silu", "k=192 r=3 pad=1 groups=12"},
           {"n=6 h=14 w=14 c=112", "relu", "k=112 r=3 pad=1 groups=7"},
           // A block shares the filter of three slabs, and of half a one.
           {"n=21 h=14 w=13 c=80", "relu", "k=80 r=3 pad=1 groups=5"},
           {"n=21 h=9 w=15 c=16", "relu6", "k=16 r=3 pad=1"},
           {"n=4 h=9 w=16 c=184", "relu6", "k=184 r=3 pad=1 groups=23"},
           {"n=1 h=1 w=33 c=256", "relu", "k=256 r=3 pad=1 groups=16"},
           {"n=5 h=20 w=1 c=64", "relu", "k=64 r=3 pad=1 groups=8"},
           {"n=40 h=5 w=15 c=24", "relu", "k=24 r=3 pad=1 groups=12"},
           {"n=9 h=28 w=28 c=1064", "relu", "k=1064 r=3 pad=1 groups=133"},
           {"n=3 h=22 w=60 c=72", "silu", "k=72 r=3 pad=1 stride=2 groups=9"},
           {"n=37 h=2 w=2 c=128", "relu", "k=128 r=3 pad=1 stride=2 groups=8"},
           {"n=5 h=28 w=28 c=16", "relu6", "k=16 r=3 pad=1 stride=2 groups=16"},
           {"n=11 h=56 w=8 c=1064", "relu6", "k=1064 r=3 pad=1 stride=2 groups=133"},
           {"n=700 h=13 w=18 c=16", "relu6", "k=16 r=3 pad=1 groups=2"},
           {"n=5 h=13 w=62 c=16", "relu", "k=16 r=3 pad=1"},
           {"n=40 h=3 w=2 c=16", "silu", "k=16 r=3 pad=1 groups=16"},
           {"n=150 h=31 w=33 c=32", "relu", "k=32 r=3 pad=1"},
           // Enough lines for each warp to take several runs of steps.
           {"n=600 h=70 w=2 c=32", "relu", "k=32 r=3 pad=1"},
           {"n=9000 h=1 w=3 c=64", "relu", "k=64 r=3 pad=1 groups=4"},
           {"n=1500 h=10 w=2 c=128", "relu", "k=128 r=3 pad=1 stride=2 groups=8"},
           {"n=1300 h=30 w=2 c=16", "silu", "k=16 r=3 pad=1 groups=4"},
           {"n=7 h=7 w=16 c=96", "silu", "k=96 r=3 pad=1 groups=3"},
           {"n=5 h=9 w=5 c=128", "relu6", "k=128 r=3 pad=1 groups=4"},
           // Groups of 32, with enough images to stand side by side, in stacks of unequal height.
           {"n=701 h=9 w=12 c=32", "relu", "k=32 r=3 pad=1"},
           {"n=1999 h=11 w=4 c=32", "silu", "k=32 r=3 pad=1"},
           {"n=75 h=7 w=7 c=1024", "relu", "k=1024 r=3 pad=1 groups=32"},
           {"n=9001 h=2 w=1 c=64", "relu6", "k=64 r=3 pad=1 groups=2"},
           {"n=90 h=7 w=7 c=2240", "relu", "k=2240 r=3 pad=1 groups=70"},  // Several waves on an H100.
           {"n=1 h=2 w=70 c=32", "relu", "k=32 r=3 pad=1"},
           {"n=3 h=29 w=26 c=72", "relu", "k=72 r=3 pad=1 stride=2 groups=3"},
           {"n=2 h=11 w=10 c=48", "gelu", "k=48 r=3 pad=2 dilation=2 groups=3"},
           {"n=33 h=14 w=14 c=216", "silu", "k=216 r=3 pad=1 groups=9"},
           {"n=2 h=9 w=10 c=112", "relu", "k=112 r=3 pad=1 groups=2"},
           {"n=2 h=40 w=37 c=32", "relu", "k=64 r=3 pad=1"},
           {"n=1 h=19 w=20 c=64", "leaky_relu", "k=24 r=3 pad=1 stride=2"},
           {"n=2 h=9 w=8 c=24", "relu", "k=48 r=1 stride=2 groups=2"},
           {"n=2 h=6 w=23 c=16", "relu", "k=16 r=1 s=7 pad=0,3 stride=1,2"}}) {
    specs.push_back(between_norms(input, dtype, act, conv));
  }
  for (const char* width : {"8", "9"})
    specs.push_back(core::text("network n=2 h=9 w=", width, " c=16 dtype=", to_string(dtype),
                               "; conv name=a k=16 r=3 pad=1 groups=4; add in=a,x"));
  specs.push_back(core::text("network n=2 h=10 w=32 c=48 dtype=", to_string(dtype),
                             "; conv name=a k=48 r=3 pad=1 stride=2 groups=6; conv name=b in=x k=48 r=3 "
                             "pad=1 stride=2 groups=3; add in=a,b"));
  specs.push_back(core::text(
      "network n=273 h=2 w=2 c=672 dtype=", to_string(dtype),
      "; avgpool; conv name=a k=28 r=1 bias=1; activation act=relu; conv name=b k=35 r=1 bias=1; "
      "activation act=hardswish; conv name=c k=528 r=1 bias=1; activation act=gelu; conv name=d k=16 r=1"));
  return specs;
}

std::vector<std::string> specs_of_dense_blocks(DType dtype) {
  const std::string type = core::text(" dtype=", to_string(dtype));
  std::vector<std::string> specs{
      "convbn n=64 c=64 h=56 w=56 k=144 r=1" + type,  // Each thread sums many rows.
      "convbn n=5 c=8 h=56 w=56 k=256 r=1" + type +
          "; bottleneck width=64 k=256; bottleneck width=64 k=256; convbn k=200 r=1",
      "bottleneck n=7 c=160 h=29 w=26 width=72 k=160 stride=2" + type + "; bottleneck width=136 k=160",
      "bottleneck n=5 c=64 h=14 w=18 width=16 k=192" + type + "; bottleneck width=72 k=64 stride=2",
      "bottleneck n=5 c=64 h=13 w=15 width=16 k=48" + type + "; bottleneck width=24 k=64 stride=2",
      "convbn n=9 c=8 h=21 w=23 k=272 r=1" + type +
          "; bottleneck width=120 k=272; bottleneck width=104 k=272",
      "network n=5 c=8 h=23 w=19" + type +
          "; conv name=a k=208 r=1; batchnorm name=b; activation name=c act=silu; slice name=d k=72; slice "
          "name=e in=c "
          "k=136 first=72; conv name=f in=d k=40 r=1; conv name=g in=e k=80 r=3 pad=1; concat name=h in=f,g; "
          "batchnorm name=i",
      "network n=7 c=72 h=53 w=51" + type +
          "; conv name=a k=200 r=1; conv name=b in=x k=200 r=3 pad=1; add in=a,b; batchnorm name=c",
      "network n=9 c=56 h=29 w=27" + type +
          "; conv name=e k=56 r=1; batchnorm name=a; activation act=relu; conv name=b k=248 r=1; batchnorm "
          "name=c; avgpool name=d; "
          "multiply in=c,d",
      "network n=150 c=8 h=9 w=8" + type +
          "; conv name=a k=72 r=1; conv name=b k=96 r=1; batchnorm name=c; avgpool name=d; multiply in=c,d",
      "basic n=37 c=272 h=7 w=5 k=272" + type + "; basic k=272",
      "convbn n=3 c=3 h=67 w=96 k=72 r=7 stride=2 pad=3" + type,
      "convbn n=300 c=1 h=28 w=28 k=32 r=3 pad=1" + type,
      "convbn n=9 c=3 h=133 w=150 k=80 r=7 stride=2 pad=3 act=relu" + type + "; maxpool r=3 stride=2 pad=1",
      "convbn n=3 c=3 h=32 w=16 k=32 r=3 pad=1 act=relu" + type + "; maxpool r=3 stride=2 pad=1"};
  // A 1x1 convolution behind a norm, for each depth of a resident filter.
  for (const auto& [input, act, k] : std::vector<std::array<const char*, 3>>{{"n=7 c=24", "relu", "136"},
                                                                             {"n=3 c=40", "relu6", "584"},
                                                                             {"n=5 c=104", "relu", "264"},
                                                                             {"n=2 c=104", "relu6", "160"},
                                                                             {"n=3 c=136", "silu", "40"},
                                                                             {"n=3 c=200", "relu6", "72"},
                                                                             {"n=29 c=328", "relu", "152"},
                                                                             {"n=2 c=328", "silu", "72"},
                                                                             {"n=2 c=56", "relu", "400"}})
    specs.push_back(core::text("network h=23 w=21 ", input, type, "; batchnorm name=a; activation act=", act,
                               "; conv name=b r=1 k=", k, "; batchnorm name=c"));
  for (const auto& [input, act, conv] : std::vector<std::array<const char*, 3>>{
           {"n=2 h=37 w=331 c=16", "silu", "k=24 r=3 pad=1"},
           {"n=3 h=20 w=21 c=32", "relu6", "k=32 r=3 pad=2 dilation=2"},
           {"n=3 h=20 w=21 c=72", "relu", "k=16 r=5 pad=0,1,3,2 stride=2,1"},
           {"n=3 h=22 w=21 c=24", "relu", "k=136 r=3 stride=2"},
           {"n=9 h=2 w=1 c=64", "relu", "k=64 r=3 pad=1"},
           {"n=7 h=29 w=27 c=40", "hardswish", "k=200 r=1"}}) {
    specs.push_back(between_norms(input, dtype, act, conv));
  }
  return specs;
}

std::vector<core::Op> every_op(int channels, DType dtype) {
  std::vector<std::string> specs;
  for (const auto list : {specs_of_every_kind, specs_of_every_activation, specs_of_every_node})
    std::ranges::copy(list(channels, dtype), std::back_inserter(specs));
  return ops_of(specs);
}

}  // namespace twinfuse::test

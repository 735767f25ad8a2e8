twinfuse_library(network
  SOURCES backward_writer.cpp forward_writer.cpp layer.cpp network.cpp shapes.cpp spec_text.cpp topology.cpp writer.cpp
          primitives/absorbed_bias.cpp primitives/add.cpp primitives/batch_norm.cpp primitives/bias.cpp
          primitives/conv.cpp primitives/gram_form.cpp primitives/input.cpp primitives/layer_norm.cpp
          primitives/pooling.cpp primitives/relu.cpp
  USES base ops)

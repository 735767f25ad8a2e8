twinfuse_library(network
  SOURCES backward_writer.cpp builder.cpp forward_writer.cpp layer.cpp network.cpp node_text.cpp partition.cpp
          shapes.cpp spec_fields.cpp spec_text.cpp terminals.cpp topology.cpp validated.cpp writer.cpp
          primitives/absorbed_bias.cpp primitives/activation.cpp primitives/add.cpp primitives/batch_norm.cpp
          primitives/bias.cpp primitives/channels.cpp primitives/conv.cpp primitives/conv_transpose.cpp
          primitives/gram_form.cpp primitives/input.cpp primitives/layer_norm.cpp primitives/pooling.cpp
          primitives/product.cpp
          primitives/shared_statistics.cpp
  USES base ops)

// The C functions for networks.
#include "twinfuse/network.hpp"

#include "api/c/boundary.hpp"
#include "network/network.hpp"

struct twinfuse_network {  // NOLINT(readability-identifier-naming): the C header names it.
  twinfuse::Network network;
};

using namespace twinfuse;
using namespace twinfuse::c;

namespace {

twinfuse_value c_value(const Network& network, NetworkValue value) {
  return {value.node, value.stamp, network.channels(value)};
}

}  // namespace

twinfuse_status twinfuse_network_create(int64_t in_channels, twinfuse_network** network, twinfuse_value* x) {
  return create(network, "network", [&] {
    const Network made(in_channels);
    given(x, "x") = c_value(made, made.x());
    return new twinfuse_network{made};
  });
}

void twinfuse_network_destroy(twinfuse_network* network) { delete network; }

twinfuse_status twinfuse_network_add(twinfuse_network* network, const char* node,
                                     const twinfuse_value* inputs, size_t input_count,
                                     twinfuse_value* result) {
  return guarded([&] {
    std::vector<NetworkValue> values;
    if (input_count > 0) given(inputs, "inputs");
    for (const twinfuse_value& input : std::span(inputs, input_count))
      values.push_back({static_cast<int>(input.node), input.stamp});
    const NetworkValue made = given(network, "network").network.node(&given(node, "node"), values);
    if (result != nullptr) *result = c_value(network->network, made);
  });
}

twinfuse_status twinfuse_network_layer(const twinfuse_network* network, twinfuse_layer** layer) {
  return create(layer, "layer", [&] {
    const Layer& whole = given(network, "network").network;
    core::require_whole(whole.network());
    return new twinfuse_layer{whole};
  });
}

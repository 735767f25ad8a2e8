#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"

namespace twinfuse::core {

Shape Input::shape(const ShapeQuery& query) const {
  const Shape& like = *query.like;
  return {like[0], size.h > 0 ? size.h : (like[1] + stride.h - 1) / stride.h,
          size.w > 0 ? size.w : (like[2] + stride.w - 1) / stride.w, channels > 0 ? channels : like[3]};
}

std::vector<ParameterInfo> Input::parameters() const { return {}; }

// The caller brings the tensor, and takes its gradient from where the readers' rules left it.
void Input::forward(ForwardWriter& /*out*/, NodeId /*node*/) const {}

void Input::backward(BackwardWriter& /*out*/, NodeId /*node*/, const Gradient& /*gradient*/) const {}

}  // namespace twinfuse::core

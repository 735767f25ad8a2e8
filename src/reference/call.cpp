#include "reference/call.hpp"

#include <type_traits>

#include "base/numeric.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {
namespace {

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, double> ? DType::kF64 : DType::kF32;

}  // namespace

template <class T>
void round_values(T* values, std::int64_t count, DType dtype) {
  if (dtype == kDTypeOf<T>) return;
  for_each_range(count, kTaskElements, [=](std::int64_t first, std::int64_t last) {
    for (std::int64_t i = first; i < last; ++i) values[i] = static_cast<T>(core::round_to(dtype, values[i]));
  });
}

template <class T>
Call<T>::Call(const core::Op& op, const core::Args& args) : op_(op), args_(args) {
  for (const core::PortInfo& info : core::ports(op)) {
    if (!core::is_floating(info.dtype)) continue;
    T*& values = values_[static_cast<int>(info.port)];
    if (info.dtype == kDTypeOf<T> && info.slice.pitch == 0) {
      values = args.as<T>(info.port);
      continue;
    }
    const std::int64_t count = element_count(info.shape);
    copies_.push_back({info, make_scratch<T>(count)});
    values = copies_.back().values.get();
    if (!info.reads()) continue;
    for_each_range(count, kTaskElements, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t i = first; i < last; ++i) {
        values[i] =
            static_cast<T>(core::load(args[info.port], info.dtype, info.slice.place(i, info.shape.back())));
      }
    });
  }
}

template <class T>
void Call<T>::write_back() const {
  for (const WideCopy& copy : copies_) {
    if (!copy.info.writes()) continue;
    void* const stored = args_[copy.info.port];
    for_each_range(element_count(copy.info.shape), kTaskElements, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t i = first; i < last; ++i)
        core::store(stored, copy.info.dtype, copy.info.slice.place(i, copy.info.shape.back()),
                    copy.values[i]);
    });
  }
}

template void round_values(float*, std::int64_t, DType);
template void round_values(double*, std::int64_t, DType);
template class Call<float>;
template class Call<double>;

}  // namespace twinfuse::reference

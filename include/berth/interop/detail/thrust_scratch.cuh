// What Thrust needs of a device: temporary memory, a policy and pointers.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <thrust/execution_policy.h>
#include <thrust/system/cuda/execution_policy.h>
#include <map>

namespace berth::detail {

/// Thrust's temporary memory, which it takes and frees in the order of the compute queue.
class thrust_scratch {
 public:
  using value_type = char;

  explicit thrust_scratch(device& place) : place_(&place) {}

  char* allocate(std::size_t bytes) {
    array block = detail::allocate(*place_, dtype::u8, {bytes});
    char* data = block.write_unchecked().as<char>();
    if (place_->backend().host_memory) place_->record()->wait();
    blocks_.emplace(data, std::move(block));
    return data;
  }

  void deallocate(char* data, std::size_t /*bytes*/) { blocks_.erase(data); }

 private:
  device* place_;
  std::map<const char*, array> blocks_;
};

template <Device D>
auto plain_thrust_policy(thrust_scratch& scratch) {
  if constexpr (Gpu<D>)
    return thrust::cuda::par_nosync(scratch).on(stream_of<D>());
  else
    return thrust::host(scratch);
}

template <Device D>
using thrust_base = decltype(plain_thrust_policy<D>(std::declval<thrust_scratch&>()));

inline void* thrust_elements(const array& x, bool written) {
  require(x.dense(), "with_thrust: a tensor of shape ", x.extents, " has the strides ", x.strides,
          "; iterate over contiguous(x)");
  void* data = (written ? x.write_unchecked() : x.read_unchecked()).data;
  if (x.place().backend().host_memory) x.place().record()->wait();
  return data;
}

}  // namespace berth::detail

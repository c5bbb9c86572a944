// Attention on the second GPU is given the cache of the first.
// devices: gpu<1> gpu<0>
#include <berth/nn/cache.hpp>

using namespace berth;

#ifdef CORRECTED
void attend(const tensor<bf16, gpu<1>>& x, const key_value_cache<gpu<1>>& cache) {
#else
void attend(const tensor<bf16, gpu<1>>& x, const key_value_cache<gpu<0>>& cache) {
#endif
  cached_attention(x, x, x, cache);
}

// The loops that are compiled for one 16-bit type. Each case runs in a process of its own.
#include <berth/berth.hpp>
#include <berth/detail/backend/cuda/typed_team.cuh>
#include <berth/detail/backend/kernels/dropout.hpp>
#include <berth/detail/backend/kernels/map.hpp>

#include <support/test.hpp>

using namespace berth;
using namespace berth::detail;

namespace {

/// The same values, starting one element off a multiple of 16 bytes.
template <class T>
tensor<T, gpu<0>> unaligned(const tensor<T, gpu<0>>& x) {
  const auto longer = concatenate(zeros<T, gpu<0>>({1}), reshape(x, {-1}));
  return reshape(slice(longer, 0, 1, longer.size()), x.shape());
}

template <class T>
void check_both_loops() {
  using values = tensor<T, gpu<0>>;
  const auto weight = random_normal<T, gpu<0>>({32}, 2);
  const auto table = rotary_table(arange<int, gpu<0>>(3), ones<float, gpu<0>>({16}));
  const std::vector<std::function<values(const values&)>> operations{
      [](const values& x) { return dropout(x, 0.25F, 1); },
      [](const values& x) { return clone(transpose(x, 0, 1)); },
      [&](const values& x) { return x * weight; },
      [&](const values& x) { return rms_normalize(x, weight); },
      [&](const values& x) { return rope(x, table); }};
  const auto x = random_normal<T, gpu<0>>({3, 2, 32}, 1);
  for (const auto& operation : operations) {
    CAPTURE(&operation - operations.data());
    CHECK(to_vector(cast<float>(operation(x))) == to_vector(cast<float>(operation(unaligned(x)))));
  }
}

}  // namespace

TEST_CASE("a typed loop gives the bits of the general one") {
  check_both_loops<bf16>();
  check_both_loops<f16>();
}

TEST_CASE("a typed loop is taken only for whole and aligned packs of one type") {
  alignas(16) std::array<bf16, 64> memory{};
  const view first{memory.data(), dtype::bf16};
  const auto type_for = [&](matrix_view to, i64 columns) {
    dropped_copies dropped{.count = 1};
    dropped.copies[0].to = to;
    return uniform_operands::type_in(
        dropout_kernel{.x = {first, 16}, .dropped = dropped, .size = {2, columns}});
  };
  CHECK(type_for({first + 8, 24}, 16) == dtype::bf16);
  CHECK(!type_for({first + 8, 24}, 12));
  CHECK(!type_for({first + 4, 24}, 16));
  CHECK(!type_for({first + 8, 20}, 16));
  CHECK(!type_for({{memory.data(), dtype::f16}, 24}, 16));

  map_kernel<float> copy;
  copy.size = {2, 16};
  copy.operands[0] = {.data = first, .column_stride = 1, .strides = {16}};
  copy.operands[1] = {.data = first, .column_stride = 1, .strides = {32}};
  CHECK(uniform_operands::type_in(copy) == dtype::bf16);
  copy.operands[1].column_stride = 2;
  CHECK(!uniform_operands::type_in(copy));
}

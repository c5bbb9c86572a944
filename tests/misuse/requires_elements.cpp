// Element types, assignment to temporaries, and the tensors of one's own kernels.
#include <berth/berth.hpp>

using namespace berth;

namespace misused_elements {

using gpu1 = gpu<1>;
using floats = tensor<float, gpu1>;
using halves = tensor<bf16, gpu1>;
using integers = tensor<std::int64_t, gpu1>;

template <class X>
concept Assigns = requires(floats value) { std::declval<X>() = value; };
template <class X>
concept AssignsGradient = requires(X w) { w.grad() = w.grad() * 5; };
template <class X>
concept AssignsSlice = requires(X x) { slice(x, 0, 0, 2) = x; };
template <class X>
concept ScalesGradient = requires(X w) { w.grad() *= 5; };

static_assert(Assigns<floats&> && !Assigns<floats> && !Assigns<halves&>);
static_assert(!AssignsGradient<floats> && !AssignsSlice<floats> && !ScalesGradient<floats>);
static_assert(std::is_nothrow_move_assignable_v<floats> && std::copyable<floats>);

struct any_kernel {
  template <class... Arguments>
  void operator()(Arguments... /*pointers*/) const {}
};

template <class D, class In, class Out>
concept Enqueues =
    requires(tensor<float, In> x, tensor<int, Out> y) { enqueue<D>(any_kernel(), x, writes(y)); };

static_assert(Enqueues<gpu1, gpu1, gpu1> && Enqueues<cpu<0>, cpu<0>, cpu<0>>);
static_assert(!Enqueues<gpu1, gpu<0>, gpu1> && !Enqueues<gpu1, gpu1, gpu<0>> &&
              !Enqueues<gpu1, cpu<1>, cpu<1>> && !Enqueues<cpu<0>, cpu<1>, cpu<0>> &&
              !Enqueues<cpu<0>, cpu<0>, cpu<1>> && !Enqueues<cpu<1>, gpu1, gpu1>);

// The deleted overloads must not take a call whose types may differ.
template <class H, class F, class I>
concept Mixes = requires(H half, F single, I ids, linear<bf16, gpu1> layer) {
  half + single;
  single -= half;
  maximum(half, single) < half;
  where(half < single, half, single);
  where(half < single, ids, 0);
  rope(half, single);
  embed(half, ids, 0);
  backward(half, single);
  layer(half, ids);
  cross_entropy(half, ids, {.bias = single});
  rms_normalize(half, half, 1e-5);
};
static_assert(Mixes<halves, floats, integers>);

template <class Advice, class... A>
concept Advises = std::same_as<detail::advice<A...>, Advice>;

static_assert(Advises<detail::element_types_differ_so_call_cast<bf16, float>, halves,
                      weight<float, gpu1>, int>);
static_assert(
    Advises<detail::wrong_element_type_so_call_cast<float, std::int64_t>, floats, integers>);
static_assert(Advises<detail::wrong_element_type_so_call_cast<bf16>, halves, gpu1>);
static_assert(
    Advises<devices_differ_so_call_transfer<gpu1, gpu<0>>, halves, tensor<float, gpu<0>>>);

}  // namespace misused_elements

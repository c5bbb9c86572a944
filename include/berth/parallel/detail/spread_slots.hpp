// How `load_model` and `save_model` see distributed tensors.
#pragma once

#include <berth/nn/detail/model_slots.hpp>
#include <berth/parallel/detail/each_part.hpp>

namespace berth::detail {

template <template <class...> class Kind, class T, class... D>
  requires Distributed<Kind<T, D...>>
struct distributed_slot_rule<Kind<T, D...>> {
  using type = Kind<T, D...>;
  static_assert(!is_partial<type>,
                "a partial sum is not saved or loaded; call sum_on or replicate");

  static distributed_slot of(const type& x) {
    distributed_slot slot{.places = {&device_for<D>...}, .axis = {}, .assign = &assign};
    if constexpr (is_sharded<type>) slot.axis = x.axis();
    if (!x.has_value()) return slot;
    slot.whole = x.shape();
    if constexpr (is_replicated<type>) {
      for (const variable& each : access::of(x).stored()) slot.parts.push_back({each, nullptr});
    } else {
      slot.parts = access::of(sharded_weight<T, D...>(x));
    }
    return slot;
  }

  static void assign(void* member, const std::vector<weight_data>& parts, int axis,
                     bool trainable) {
    type& x = *static_cast<type*>(member);
    if constexpr (is_replicated<type>) {
      x = access::typed<type>(trainable ? replicas::trainable(plain_parts(parts))
                                        : replicas(plain_parts(parts)));
    } else {
      if constexpr (requires { x.plain(); }) {
        if (parts[0].packed) return void(x = access::typed<type>(parts, axis));
      }
      const shards plain(plain_parts(parts), axis);
      x = access::typed<sharded<T, D...>>(trainable ? trainable_shards(plain) : plain);
    }
  }
};

}  // namespace berth::detail

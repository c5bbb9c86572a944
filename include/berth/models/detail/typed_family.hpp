// Erases a family's types. Its block is compiled once for each element type, for no tag but the
// stand-in, so the cost of a family does not multiply by the devices that a program supports.
#pragma once

#include <berth/models/layer_loader.hpp>

namespace berth {

template <class... Families>
struct one_of;

namespace detail {

/// A block, or a tower.
template <class T, class Part>
auto erase_part(Part part) {
  return [part = std::move(part)](const variable& x, const auto& context) {
    const recording_scope forward(recording());  // its `+=` never writes a parameter
    return access::take<T, erased_device>(part(access::make<T, erased_device>(x), context));
  };
}

template <class Family>
concept HasTower =
    requires(const typename Family::config& config, layer_loader<float, erased_device>& load) {
      Family::make_tower(config, load);
    };

template <class Family>
class typed_family final : public configured_family {
 public:
  explicit typed_family(typename Family::config own) : config_(std::move(own)) {}

  static std::shared_ptr<const configured_family> configure(const config_reader& reader) {
    return std::make_shared<typed_family>(Family::read_config(reader));
  }

  const decoder_config& config() const override { return config_; }

 private:
  block_function make_typed_block(layer_source& source, int index) const override {
    return with_loader<block_function>(source, block_prefix(index), [&](auto& load) {
      return Family::make_block(config_, load, index);
    });
  }

  tower_function make_typed_tower(layer_source& source) const override {
    if constexpr (HasTower<Family>) {
      return with_loader<tower_function>(
          source, tower_prefix, [&](auto& load) { return Family::make_tower(config_, load); });
    } else {
      return {};
    }
  }

  template <class Erased, class Make>
  static Erased with_loader(layer_source& source, const std::string& prefix, const Make& make) {
    const auto in = [&]<class T>(T) -> Erased {
      auto load = access::typed<layer_loader<T, erased_device>>(&source, prefix);
      return erase_part<T>(make(load));
    };
    if (source.type() == dtype::bf16) return in(bf16{});
    return source.type() == dtype::f16 ? in(f16{}) : in(float{});
  }

  typename Family::config config_;
};

template <class Family>
void add_families(family_list& list, std::type_identity<Family> /*family*/) {
  for (const char* type : Family::model_types)
    list.push_back({type, &typed_family<Family>::configure, HasTower<Family>});
}

template <class... Families>
void add_families(family_list& list, std::type_identity<one_of<Families...>> /*families*/) {
  (add_families(list, std::type_identity<Families>{}), ...);
}

template <class Family>
family_list entries_of() {
  family_list list;
  add_families(list, std::type_identity<Family>{});
  return list;
}

}  // namespace detail
}  // namespace berth

// Erases a family's types. Its block is compiled once for each element type, for no tag but the
// stand-in, so the cost of a family does not multiply by the devices that a program supports.
#pragma once

#include <berth/models/layer_loader.hpp>

namespace berth {

template <class... Families>
struct one_of;

namespace detail {

template <class T, class Block>
block_function erase_block(Block block) {
  return [block = std::move(block)](const variable& x, const sequence_context<stand_in>& context) {
    return access::take<T, stand_in>(block(access::make<T, stand_in>(x), context));
  };
}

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
    if (source.type() == dtype::bf16) return make<bf16>(source, index);
    return source.type() == dtype::f16 ? make<f16>(source, index) : make<float>(source, index);
  }

  template <class T>
  block_function make(layer_source& source, int index) const {
    auto load = access::typed<layer_loader<T, stand_in>>(&source, block_prefix(index));
    return erase_block<T>(Family::make_block(config_, load, index));
  }

  typename Family::config config_;
};

template <class Family>
struct family_entries {
  static void add_to(family_list& list) {
    for (const char* type : Family::model_types)
      list.push_back({type, &typed_family<Family>::configure});
  }
};

template <class... Families>
struct family_entries<one_of<Families...>> {
  static void add_to(family_list& list) { (family_entries<Families>::add_to(list), ...); }
};

template <class Family>
family_list entries_of() {
  family_list list;
  family_entries<Family>::add_to(list);
  return list;
}

}  // namespace detail
}  // namespace berth

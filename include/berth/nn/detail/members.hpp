// A shortcut through Hana's reflection, for layers that most programs have on every device.
#pragma once

namespace berth::detail {

/// A specialisation has `each(layer, visit)`, which calls `visit(name, variable)` for the tensors
/// that reflection would find. Reflecting is most of what a further tag costs to compile.
template <class Layer>
struct tensor_members {};

}  // namespace berth::detail

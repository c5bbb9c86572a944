// A tensor's flat shards over the ranks, as ZeRO-1 and FSDP have them.
#pragma once

#include <berth/parallel/communicator.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

inline rank_group ranks_of(device& place) {
  const rank_options options;
  return {connection_of(place, options), options.deadline};
}

inline region slice_for(const shape& whole, int rank, int ranks) {
  const i64 count = whole.elements(), each = elements_per_rank(count, ranks);
  const i64 first = smaller(rank * each, count);
  return {whole, region::flat, first, smaller(each, count - first)};
}

inline array slice_of(const array& x, const region& own) {
  return sliced(reshaped(x, {x.elements()}), 0, own.first, own.count);
}

/// A trainable shard. That of a matrix keeps two axes, because `decay_only_matrices` tests that.
BERTH_LAZY inline variable shard_leaf(const array& values, const region& own) {
  variable leaf = make_leaf(own.whole.rank() < 2 ? values : reshaped(values, {1, own.count}));
  leaf.origin->part = std::make_shared<leaf_part>(leaf_part{own, leaf.origin->order});
  return leaf;
}

/// The block of an all-gather or a reduce-scatter between a tensor and its shards.
inline collective::block shard_block(const void* from, void* to, i64 elements, int ranks) {
  return {from, to, elements_per_rank(elements, ranks), elements};
}

/// The same with this rank's shard in its place within the tensor.
inline collective::block block_in_place(collective_kind kind, view whole, i64 elements,
                                        const rank_group& ranks) {
  void* own = (whole + slice_for({elements}, ranks.rank(), ranks.size()).first).data;
  return kind == collective_kind::all_gather ? shard_block(own, whole.data, elements, ranks.size())
                                             : shard_block(whole.data, own, elements, ranks.size());
}

/// Completes dense arrays of one type, of which each rank has written its own shard. The compute
/// stream waits for that, since kernels may read them through other views.
BERTH_LAZY inline void gather_in_place(std::span<const array> all) {
  device& place = all[0].place();
  const rank_group ranks = ranks_of(place);
  collective call{
      .kind = collective_kind::all_gather, .type = all[0].type, .deadline = ranks.deadline};
  for (const array& each : all)
    call.blocks.push_back(block_in_place(call.kind, each.write(), each.elements(), ranks));
  place.wait(stream_kind::compute, ranks.link->start(std::move(call)));
  lineage::current().launched();
}

}  // namespace berth::detail

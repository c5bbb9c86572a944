// Detects two ranks on one GPU.
#pragma once

#include <berth/base/error.hpp>

#include <algorithm>
#include <string>
#include <vector>

namespace berth::detail {

/// Which rank uses which GPU, over all of the ranks' devices so far.
class gpu_claims {
 public:
  /// Bytes of a claim.
  static constexpr std::size_t size = 128;

  static std::string claim(const std::string& identity, const std::string& device_name) {
    std::string out = text(identity, "\n", device_name);
    out.resize(size);
    return out;
  }

  /// Takes a claim from each rank, in order. Throws if two ranks have one GPU.
  void add(std::string_view claims) {
    for (int rank = 0; !claims.empty(); ++rank, claims.remove_prefix(size)) {
      const auto one = claims.substr(0, std::min(size, claims.find('\0')));
      const std::size_t split = one.find('\n');
      const entry next{rank, std::string(one.substr(0, split)), std::string(one.substr(split + 1))};
      for (const entry& known : entries_) {
        require<device_error>(known.rank == rank || known.identity != next.identity,
                              "communicator: rank ", known.rank, "'s ", known.name, " and rank ",
                              rank, "'s ", next.name, " are the same GPU, ", next.identity, advice);
      }
      entries_.push_back(next);
    }
  }

  static constexpr const char* advice =
      "; start no more ranks than there are GPUs, or set BERTH_ALLOW_SHARED_CARDS=1 for a test";

 private:
  struct entry {
    int rank;
    std::string identity, name;
  };
  std::vector<entry> entries_;
};

}  // namespace berth::detail

// One part of berth/cuda.cuh. The compaction of counted tokens, apart because CUB is slow to
// compile.
#pragma once

#include <berth/detail/backend/cuda/parts/select.cuh>

// Attention by cuDNN. Include this in one file and link cuDNN, or link berth::cudnn.
#pragma once

#include <berth/detail/backend/cuda/cudnn.cuh>

// A unit of the prebuilt library: host code that fine-tuning does not need.
#pragma once

#include <berth/models/detail/generate.inl>
#include <berth/parallel/detail/each_part.inl>
#include <berth/parallel/detail/replicas.inl>
#include <berth/parallel/detail/split_loss.inl>
#include <berth/parallel/detail/spread_parts.inl>
#include <berth/parallel/detail/spread_types.inl>
#include <berth/train/detail/distillation.inl>
#include <berth/train/detail/dpo.inl>
#include <berth/train/detail/grpo.inl>

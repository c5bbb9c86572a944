// The library's compiled code, for a program that defines BERTH_PREBUILT in all its files. It
// includes this in one of them, before any other header of berth, or links berth::prebuilt.
#pragma once

#ifndef BERTH_PREBUILT
#ifdef BERTH_OUT_OF_LINE
#error "include berth/prebuilt.hpp before any other header of berth, or define BERTH_PREBUILT"
#endif
#define BERTH_PREBUILT
#endif

#include <berth/prebuilt/core.inl>
#include <berth/prebuilt/decoding.inl>
#include <berth/prebuilt/host.inl>
#include <berth/prebuilt/layers.inl>
#include <berth/prebuilt/more_host.inl>

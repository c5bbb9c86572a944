// berth's version, as macros for `#if`. CMake reads it from here.
#pragma once

// NOLINTBEGIN(modernize-macro-to-enum)
#define BERTH_VERSION_MAJOR 0
#define BERTH_VERSION_MINOR 2
#define BERTH_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

# berth::png: libpng, for a program that includes io/png.hpp.
find_package(PNG 1.6 QUIET GLOBAL)
if(NOT PNG_FOUND)
  message(STATUS "berth: libpng was not found, so programs cannot read images")
  return()
endif()

add_library(berth_png INTERFACE)
target_link_libraries(berth_png INTERFACE berth::berth PNG::PNG)
target_compile_definitions(berth_png INTERFACE BERTH_WITH_PNG)
berth_publish(png berth_png)

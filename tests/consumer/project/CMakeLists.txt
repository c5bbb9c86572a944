# A user's project. consume.cmake copies it out of the checkout, with examples/split_model.cpp.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)
set(PROGRAM split_model CACHE STRING "The program to build")

if(REPOSITORY)
  include(FetchContent)
  set(BERTH_COMPONENTS ${COMPONENTS})
  FetchContent_Declare(berth GIT_REPOSITORY ${REPOSITORY} GIT_TAG v${VERSION})
  FetchContent_MakeAvailable(berth)
else()
  find_package(berth ${VERSION} REQUIRED COMPONENTS ${COMPONENTS})
  find_package(berth REQUIRED)  # as another dependency might
endif()

add_executable(${PROGRAM} ${PROGRAM}.cpp)
list(TRANSFORM COMPONENTS PREPEND berth:: OUTPUT_VARIABLE parts)
target_link_libraries(${PROGRAM} PRIVATE berth::berth ${parts})

# A user's own package may depend on berth.
add_library(library INTERFACE)
target_link_libraries(library INTERFACE berth::berth ${parts})
install(TARGETS library EXPORT library)
install(EXPORT library DESTINATION share/cmake/library)

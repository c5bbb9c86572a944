# libFuzzer comes with Clang, so this target has a compiler of its own. It is built on request:
#   cmake --build BUILD --target fuzz
find_program(BERTH_FUZZ_COMPILER NAMES clang++-19 clang++)
set(BERTH_FUZZ_SECONDS 600 CACHE STRING "How long the target 'fuzz' runs")
if(BERTH_FUZZ_COMPILER)
  add_custom_command(OUTPUT fuzz_parsers
    COMMAND ${BERTH_FUZZ_COMPILER} -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined
      -fno-sanitize-recover=all -I${PROJECT_SOURCE_DIR}/include -MD -MF fuzz_parsers.d
      ${CMAKE_CURRENT_SOURCE_DIR}/parsers.cpp -o fuzz_parsers -lopenblas -pthread
    DEPENDS parsers.cpp DEPFILE fuzz_parsers.d VERBATIM)
  add_custom_target(fuzz
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/seed.sh corpus
    COMMAND ./fuzz_parsers corpus -max_total_time=${BERTH_FUZZ_SECONDS}
    DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/fuzz_parsers USES_TERMINAL VERBATIM)
endif()

# Every build compiles it, so that it keeps up with the library.
add_library(berth_fuzz_parsers OBJECT parsers.cpp)
target_link_libraries(berth_fuzz_parsers PRIVATE berth_test_options)

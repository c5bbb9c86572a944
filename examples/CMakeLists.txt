find_package(CLI11 2 REQUIRED)
add_compile_definitions(BERTH_EXAMPLES_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
berth_add_programs("" CLI11::CLI11)

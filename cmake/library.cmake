# berth::berth: the headers and what they need.

find_package(Threads REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_path(BERTH_HANA_INCLUDE boost/hana.hpp REQUIRED)
find_library(BERTH_OPENBLAS openblas REQUIRED)

add_library(berth INTERFACE)
add_library(berth::berth ALIAS berth)
target_include_directories(berth INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(berth SYSTEM INTERFACE ${BERTH_HANA_INCLUDE})
target_link_libraries(berth INTERFACE nlohmann_json::nlohmann_json ${BERTH_OPENBLAS} Threads::Threads)
target_compile_features(berth INTERFACE cxx_std_20)

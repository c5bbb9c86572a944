# berth::prebuilt: the code behind the typed layer, compiled once a build instead of in every file.
if(NOT berth_blas_FOUND OR NOT berth_hana_FOUND OR NOT berth_json_FOUND)
  return()
endif()

file(CONFIGURE OUTPUT ${berth_parts_dir}/prebuilt.cpp CONTENT "#include <berth/prebuilt.hpp>\n")
add_library(berth_prebuilt STATIC EXCLUDE_FROM_ALL ${berth_parts_dir}/prebuilt.cpp)
set_target_properties(berth_prebuilt PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(berth_prebuilt PUBLIC BERTH_PREBUILT)
target_link_libraries(berth_prebuilt PUBLIC berth::berth PRIVATE $<TARGET_NAME_IF_EXISTS:berth_warnings>)
berth_publish(prebuilt berth_prebuilt)

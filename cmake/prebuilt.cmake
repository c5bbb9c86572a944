# berth::prebuilt: the code behind the typed layer, compiled once a build instead of in every file.
if(NOT berth_blas_FOUND OR NOT berth_hana_FOUND OR NOT berth_json_FOUND OR NOT berth_xxhash_FOUND)
  return()
endif()

# The files of prebuilt.hpp go into units, which compile side by side. Those that finetune does not use are a
# library of their own, so that berth's first example need not wait for them.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${berth_INCLUDE_DIR}/berth/prebuilt.hpp)
add_library(berth_prebuilt_training STATIC EXCLUDE_FROM_ALL)
add_library(berth_prebuilt STATIC EXCLUDE_FROM_ALL)
block()
  file(STRINGS ${berth_INCLUDE_DIR}/berth/prebuilt.hpp rest REGEX "^#include <berth/")

  # Takes the files that match `wanted` and not `unwanted` out of `rest`.
  function(berth_add_unit library unit wanted unwanted)
    set(lines ${rest})
    list(FILTER lines INCLUDE REGEX "${wanted}")
    list(FILTER lines EXCLUDE REGEX "${unwanted}")
    list(REMOVE_ITEM rest ${lines})
    set(rest "${rest}" PARENT_SCOPE)
    list(JOIN lines "\n" text)
    set(file ${berth_parts_dir}/prebuilt/${unit}.cpp)
    file(CONFIGURE OUTPUT ${file} CONTENT "${text}\n")
    target_sources(${library} PRIVATE ${file})
    # These have no kernel, and little that an optimizer could speed up.
    if(unit MATCHES "host$" AND CMAKE_CXX_FLAGS_RELEASE MATCHES "-O[23]")
      set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
    endif()
  endfunction()

  set(only_io "/(model_file|training_state)\\.hpp")
  berth_add_unit(berth_prebuilt decoding "/impl/(cache|decoding|sample)\\.hpp" "^$")
  berth_add_unit(berth_prebuilt more_host "/impl/(generate|grpo|split_loss|spread_types)\\.hpp" "^$")
  berth_add_unit(berth_prebuilt_training core "<berth/(detail|tensor|ops|quant|optim)/" "${only_io}")
  berth_add_unit(berth_prebuilt_training layers "<berth/(loss|nn)/" "${only_io}")
  berth_add_unit(berth_prebuilt_training host . "^$")
endblock()
set_target_properties(berth_prebuilt berth_prebuilt_training PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(berth_prebuilt_training PUBLIC BERTH_PREBUILT)
target_link_libraries(berth_prebuilt_training PUBLIC berth::berth PRIVATE $<TARGET_NAME_IF_EXISTS:berth_warnings>)
target_link_libraries(berth_prebuilt PUBLIC berth_prebuilt_training PRIVATE $<TARGET_NAME_IF_EXISTS:berth_warnings>)
berth_publish(prebuilt berth_prebuilt)

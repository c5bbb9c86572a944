# berth::prebuilt: the code behind the typed layer, compiled once a build instead of in every file.
if(NOT berth_blas_FOUND OR NOT berth_hana_FOUND OR NOT berth_json_FOUND OR NOT berth_xxhash_FOUND)
  return()
endif()

# The units of include/berth/prebuilt/ compile side by side. Those that finetune does not use are a
# library of their own, so that berth's first example need not wait for them.
function(berth_add_prebuilt library)
  add_library(${library} STATIC EXCLUDE_FROM_ALL)
  foreach(unit IN LISTS ARGN)
    set(file ${berth_parts_dir}/prebuilt/${unit}.cpp)
    file(CONFIGURE OUTPUT ${file} CONTENT "#include <berth/prebuilt/${unit}.inl>\n")
    target_sources(${library} PRIVATE ${file})
    # These units have no kernel, and little that an optimizer could speed up.
    if(unit MATCHES "host$" AND CMAKE_CXX_FLAGS_RELEASE MATCHES "-O[23]")
      set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
    endif()
  endforeach()
endfunction()

berth_add_prebuilt(berth_prebuilt_training core layers host)
berth_add_prebuilt(berth_prebuilt decoding more_host)
set_target_properties(berth_prebuilt berth_prebuilt_training PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(berth_prebuilt_training PUBLIC BERTH_PREBUILT)
target_link_libraries(berth_prebuilt_training PUBLIC berth::berth PRIVATE $<TARGET_NAME_IF_EXISTS:berth_warnings>)
target_link_libraries(berth_prebuilt PUBLIC berth_prebuilt_training PRIVATE $<TARGET_NAME_IF_EXISTS:berth_warnings>)
berth_publish(prebuilt berth_prebuilt)

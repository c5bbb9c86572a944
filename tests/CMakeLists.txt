find_package(doctest 2.4 REQUIRED)

# How every test file is compiled.
add_library(berth_test_options INTERFACE)
target_include_directories(berth_test_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(berth_test_options INTERFACE
  BERTH_TEST_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_link_libraries(berth_test_options INTERFACE berth::berth berth_warnings doctest::doctest
  $<TARGET_NAME_IF_EXISTS:berth_png>)
# Optimizing the tests takes longer than it saves, except under ThreadSanitizer.
set(level -O0)
if(BERTH_SANITIZE STREQUAL "thread")
  set(level -O1)
endif()
target_compile_options(berth_test_options INTERFACE ${level} -UNDEBUG)
if(BERTH_SANITIZE)
  set(sanitize -g1 -fsanitize=${BERTH_SANITIZE} -fno-sanitize-recover=all)
  target_compile_definitions(berth_test_options INTERFACE BERTH_TEST_CPU_ONLY)
  target_compile_options(berth_test_options INTERFACE ${sanitize})
  target_link_options(berth_test_options INTERFACE -fsanitize=${BERTH_SANITIZE})
  if(TARGET berth_prebuilt)
    target_compile_options(berth_prebuilt PRIVATE ${sanitize})
    target_compile_options(berth_prebuilt_training PRIVATE ${sanitize})
  endif()
endif()

# Optimized even in an unoptimized build, so that the tests run vectorized kernels.
if(TARGET berth_prebuilt AND CMAKE_CXX_FLAGS_RELEASE STREQUAL "-O0")
  set(kernel_level -O2)
  set(host_level -O1)
  if(BERTH_SANITIZE)
    set(kernel_level -O1)
    set(host_level -O0)
  endif()
  set(units core layers decoding)
  list(TRANSFORM units REPLACE ".+" "${berth_parts_dir}/prebuilt/\\0.cpp")
  set_source_files_properties(${units} TARGET_DIRECTORY berth_prebuilt
    PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:${kernel_level}>)
  set_source_files_properties(${berth_parts_dir}/prebuilt/host.cpp TARGET_DIRECTORY berth_prebuilt
    PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:${host_level}>)
endif()

add_library(berth_test_main OBJECT support/main.cpp)
target_link_libraries(berth_test_main PUBLIC berth_test_options $<TARGET_NAME_IF_EXISTS:berth_prebuilt>)

# An #include of each host header, for header-only files. MPI, oneDNN, DLPack and libpng may be missing.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${berth_INCLUDE_DIR} ${berth_INCLUDE_DIR}/*.hpp)
list(FILTER headers EXCLUDE REGEX "/(mpi[a-z_]*|onednn|dlpack[a-z_]*|png[a-z_]*|prebuilt)\\.hpp$")
list(TRANSFORM headers REPLACE "(.+)" "#include <\\1>\n")
string(JOIN "" berth_every_header ${headers})

# Plain `tests/run` builds this target, and runs the tests that have the label "quick".
add_custom_target(berth_quick_tests)

# Adds a test to those, with the targets that it needs.
function(berth_mark_quick test)
  set_property(TEST ${test} APPEND PROPERTY LABELS quick)
  foreach(target IN LISTS ARGN)
    add_dependencies(berth_quick_tests ${target})
  endforeach()
endfunction()

# Registers a run of a doctest program. It fails if its arguments select no test.
function(berth_add_test name program)
  add_test(NAME ${name} COMMAND ${program} ${ARGN})
  set_tests_properties(${name} PROPERTIES
    FAIL_REGULAR_EXPRESSION "test cases: +0 " SKIP_RETURN_CODE 77 TIMEOUT 900)
  # The CPU suite, the programs, and the GPU suite on a GPU and on the simulator.
  if((program MATCHES "^berth_(program_)?tests$" AND NOT name MATCHES "^programs.(good_checkpoints|saving)$")
     OR name MATCHES "^gpu_emulated(_hopper)?$")
    berth_mark_quick(${name} ${program})
  endif()
endfunction()

# Registers a test that cannot run on this machine.
function(berth_skip_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()

# Without libpng, takes the tests that read images out of the list named `variable`.
macro(berth_drop_image_tests variable)
  if(NOT TARGET berth_png)
    list(FILTER ${variable} EXCLUDE REGEX "(images|vision)\\.cpp$")
  endif()
endmacro()
if(NOT TARGET berth_png)
  berth_skip_test(images "libpng was not found")
endif()

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.cpp)
berth_drop_image_tests(sources)
list(FILTER sources EXCLUDE REGEX "^(fuzz|programs|ranks|simulator)/")
list(REMOVE_ITEM sources support/main.cpp)
if(BERTH_DLPACK_INCLUDE)
  target_include_directories(berth_test_options SYSTEM INTERFACE ${BERTH_DLPACK_INCLUDE})
else()
  list(REMOVE_ITEM sources interop/dlpack.cpp)
endif()
include(${PROJECT_SOURCE_DIR}/cmake/batches.cmake)
berth_batch_sources(units ${BERTH_TEST_BATCHES} ${sources})
add_library(berth_test_objects OBJECT ${units})
target_link_libraries(berth_test_objects PUBLIC berth_test_options $<TARGET_NAME_IF_EXISTS:berth_prebuilt>)

add_executable(berth_tests)
target_link_libraries(berth_tests PRIVATE berth_test_objects berth_test_main
  $<TARGET_NAME_IF_EXISTS:berth_cuda> $<TARGET_NAME_IF_EXISTS:berth_cudnn>)
# ThreadSanitizer cannot see the atomics of a library that was built without it.
if(TARGET berth_onednn AND NOT BERTH_SANITIZE STREQUAL "thread")
  target_link_libraries(berth_tests PRIVATE berth_onednn)
endif()

list(TRANSFORM sources REPLACE "/.*" "" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)
foreach(folder IN LISTS folders)
  berth_add_test(${folder} berth_tests
    "--source-file=*/tests/${folder}/*" "--test-case-exclude=loss fixtures*")
endforeach()
berth_add_test(loss_fixtures berth_tests "--test-case=loss fixtures*")
set_tests_properties(generation loss models parallel PROPERTIES COST 30)  # the longest start first

if(BERTH_SANITIZE)
  return()
endif()

# `--reference` compiles this itself. This target subjects it to the warnings and clang-tidy.
add_library(berth_reference_programs OBJECT reference/programs/operations.cpp)
target_link_libraries(berth_reference_programs PRIVATE berth_test_options $<TARGET_NAME_IF_EXISTS:berth_prebuilt>)

# The loops that this processor would not choose, and GEMMs without oneDNN or its bf16 kernels.
function(berth_test_cpu_loops name)
  berth_add_test(cpu.${name} berth_tests
    "--source-file=*/backend/cpu_loops.cpp,*/nn/attention.cpp,*/generation/layers.cpp,*/quant/quantized.cpp,*/io/packed.cpp")
  set_tests_properties(cpu.${name} PROPERTIES ENVIRONMENT "${ARGN}")
endfunction()
berth_test_cpu_loops(baseline BERTH_CPU_ISA=baseline BERTH_ONEDNN=0)
berth_test_cpu_loops(avx2 BERTH_CPU_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2)
berth_test_cpu_loops(avx512 BERTH_CPU_ISA=avx512 ONEDNN_MAX_CPU_ISA=AVX512_CORE)

berth_add_test(gpu berth_tests --gpu)
include(loss/real_gpus.cmake)
add_test(NAME docs.snippets COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/docs/snippets.cmake)
berth_mark_quick(docs.snippets)

# Registers a file of Python's unittest, which gets the remaining arguments.
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
function(berth_add_python_test name file)
  if(Python3_FOUND)
    add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${ARGN})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300)
  else()
    berth_skip_test(${name} "Python 3.10 was not found")
  endif()
endfunction()

berth_add_python_test(docs.links docs/test_links.py)
berth_mark_quick(docs.links)

if(TARGET benchmark_ledger)
  berth_add_python_test(ledger ledger/test_targets.py $<TARGET_FILE:benchmark_ledger>)
  berth_mark_quick(ledger benchmark_ledger)
  # tests/run installs cuobjdump beside the build folder.
  file(GLOB wheel ${CMAKE_BINARY_DIR}/../disassembler/lib/*/site-packages/nvidia/*/bin)
  find_program(cuobjdump cuobjdump HINTS ${wheel} ${CUDAToolkit_BIN_DIR} NO_CACHE)
  if(TARGET berth_cuda AND cuobjdump)
    berth_add_python_test(ledger.instructions ledger/test_instructions.py $<TARGET_FILE:benchmark_ledger> ${cuobjdump}
      "$<JOIN:$<FILTER:$<TARGET_OBJECTS:berth_cuda_parts>,INCLUDE,/(decoding|experts|quant)\\.cu>,$<COMMA>>")
    set_tests_properties(ledger.instructions PROPERTIES SKIP_RETURN_CODE 77)
  else()
    berth_skip_test(ledger.instructions "nvcc or cuobjdump was not found")
  endif()
  berth_mark_quick(ledger.instructions benchmark_ledger)
endif()
if(TARGET berth_cuda)
  add_subdirectory(simulator)
endif()
if(BERTH_EXAMPLES)
  add_subdirectory(programs)
  add_subdirectory(interop)
endif()

# For the tests that run a compiler themselves.
get_target_property(berth_include_flags berth INTERFACE_INCLUDE_DIRECTORIES)
get_target_property(json nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
list(APPEND berth_include_flags ${json})
list(REMOVE_ITEM berth_include_flags ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
list(TRANSFORM berth_include_flags PREPEND -I)

add_subdirectory(misuse)
add_subdirectory(structs)
add_subdirectory(fuzz)
add_subdirectory(ranks)
add_subdirectory(hardware)

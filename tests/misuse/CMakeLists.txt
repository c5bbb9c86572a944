# Runs the real compilers on each file in faults/, and on its corrected version.
set(host ${CMAKE_CXX_COMPILER} -std=c++20 ${berth_include_flags} -fsyntax-only)
set(nvcc ${CMAKE_CUDA_COMPILER} -std=c++20 ${berth_include_flags} -x cu --ptx)
if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND nvcc -ccbin ${CMAKE_CUDA_HOST_COMPILER})
endif()
# The chain of includes counts among an error's lines, and is longest through berth.hpp.
file(CONFIGURE OUTPUT all.hpp CONTENT "#include <berth/berth.hpp>\n")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(most_lines 12)
  add_test(NAME misuse.host.precompile COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 ${berth_include_flags} all.hpp)
  add_test(NAME misuse.host.clean_up COMMAND ${CMAKE_COMMAND} -E rm -f all.hpp.gch)
  set_tests_properties(misuse.host.precompile PROPERTIES FIXTURES_SETUP precompiled_header)
  set_tests_properties(misuse.host.clean_up PROPERTIES FIXTURES_CLEANUP precompiled_header)
endif()

file(GLOB faults CONFIGURE_DEPENDS faults/*.cpp)
foreach(fault IN LISTS faults)
  cmake_path(GET fault STEM name)
  set(check -DFILE=${fault} -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
  add_test(NAME misuse.host.${name} COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${host};-include;all.hpp"
    -DMOST_LINES=${most_lines} ${check})
  set_tests_properties(misuse.host.${name} PROPERTIES FIXTURES_REQUIRED precompiled_header)
  if(TARGET berth_cuda)
    add_test(NAME misuse.nvcc.${name} COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${nvcc};-o;${name}.ptx" ${check})
  endif()
endforeach()

set(warnings 9 10 11 12)
list(TRANSFORM warnings REPLACE ".+" "scope.cpp:\\0:[0-9]+: warning")
list(JOIN warnings ".*" warnings)
add_test(NAME misuse.host.unnamed_scope COMMAND ${host} -DBERTH_PREBUILT ${CMAKE_CURRENT_SOURCE_DIR}/warnings/unnamed_scope.cpp)
set_tests_properties(misuse.host.unnamed_scope PROPERTIES PASS_REGULAR_EXPRESSION "${warnings}" ENVIRONMENT LC_ALL=C)

# nvcc has a front end of its own, which must agree about every `requires`.
if(TARGET berth_cuda)
  get_target_property(doctest doctest::doctest INTERFACE_INCLUDE_DIRECTORIES)
  list(TRANSFORM doctest PREPEND -Xcompiler=-I)
  file(GLOB suites CONFIGURE_DEPENDS requires*.cpp)
  foreach(suite IN LISTS suites)
    cmake_path(GET suite STEM name)
    add_test(NAME misuse.nvcc.${name} COMMAND ${nvcc} -DBERTH_PREBUILT ${doctest}
      -I${PROJECT_SOURCE_DIR}/tests -o ${name}.ptx ${suite})
  endforeach()
endif()

# The corrected versions, in one file.
list(TRANSFORM faults REPLACE "(.+)" "#include \"\\1\"  // NOLINT(bugprone-suspicious-include)\n")
string(JOIN "" twins "#define CORRECTED\n" ${faults})
file(CONFIGURE OUTPUT corrected.cpp CONTENT "${twins}" @ONLY)
add_test(NAME misuse.host.corrected COMMAND ${host} corrected.cpp)
if(TARGET berth_cuda)
  add_test(NAME misuse.nvcc.corrected COMMAND ${nvcc} -o corrected.ptx corrected.cpp)
endif()

# The same after every header, for the build's warnings and for clang-tidy.
file(CONFIGURE OUTPUT everything.cpp CONTENT "${berth_every_header}${twins}" @ONLY)
add_library(berth_everything OBJECT ${CMAKE_CURRENT_BINARY_DIR}/everything.cpp)
target_link_libraries(berth_everything PRIVATE berth_test_options)

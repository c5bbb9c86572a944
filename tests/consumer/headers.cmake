# CHECK=layers: a folder includes only from the folders before it.
# CHECK=alone: each host header compiles with only what it includes, and Clang has no warning.
cmake_minimum_required(VERSION 3.25)

set(root ${SOURCE}/include/berth)
if(CHECK STREQUAL "layers")
  set(order base math backend tensor ops loss quant io nn optim parallel models interop)
  file(GLOB_RECURSE headers RELATIVE ${root} ${root}/*)
  list(FILTER headers INCLUDE REGEX /)
  foreach(header IN LISTS headers)
    string(REGEX REPLACE "/.*" "" folder ${header})
    list(FIND order ${folder} own)
    if(own EQUAL -1)
      message(SEND_ERROR "${folder}/ has no place in the order of folders")
    endif()
    file(STRINGS ${root}/${header} lines REGEX "^ *# *include *(<berth/|\")")
    foreach(line IN LISTS lines)
      string(REGEX REPLACE ".*<berth/([^/]*)/.*" "\\1" folder "${line}")
      list(FIND order "${folder}" other)
      if(other EQUAL -1 OR other GREATER own)
        message(SEND_ERROR "${header} must not have ${line}")
      endif()
    endforeach()
  endforeach()
  return()
endif()

if(NOT CLANG)
  message("skipped: Clang was not found")
  return()
endif()

list(REMOVE_ITEM INCLUDES /usr/include)
list(TRANSFORM INCLUDES PREPEND -I)
set(clang ${CLANG} -std=c++20 ${INCLUDES} -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror)
# Some warnings come only from templates that a program instantiates.
execute_process(COMMAND ${clang} -fsyntax-only ${SOURCE}/examples/split_model.cpp COMMAND_ERROR_IS_FATAL ANY)

execute_process(COMMAND ${CLANG} -dumpversion OUTPUT_VARIABLE version)
if(version VERSION_LESS 19)
  message("skipped: the modules of Clang before 19 do not take libstdc++")
  return()
endif()

# As submodules with local visibility, the headers are parsed once in all, and yet each sees only the
# declarations and macros that it includes.
file(GLOB_RECURSE headers ${root}/*.hpp)
list(FILTER headers EXCLUDE REGEX "/(mpi|dlpack)\\.hpp$")  # these need libraries that may be missing
set(map "module berth {\n")
foreach(header IN LISTS headers)
  string(MAKE_C_IDENTIFIER ${header} name)
  string(APPEND map "  module ${name} { header \"${header}\" export * }\n")
endforeach()
file(WRITE berth.modulemap "${map}}\n")
execute_process(COMMAND ${clang}
  -fmodules -fno-implicit-module-maps -fmodule-name=berth -Xclang -fmodules-local-submodule-visibility
  -Xclang -emit-module -x c++ -c berth.modulemap -o berth.pcm COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE berth.pcm)

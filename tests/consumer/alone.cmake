# Each host header compiles with only what it includes, and Clang has no warning.
cmake_minimum_required(VERSION 3.25)

set(root ${SOURCE}/include/berth)
if(NOT CLANG)
  message("skipped: Clang was not found")
  return()
endif()

set(json_folders ${INCLUDES} /usr/include)
list(REMOVE_ITEM INCLUDES /usr/include)
list(TRANSFORM INCLUDES PREPEND -I)
set(clang ${CLANG} -std=c++20 ${INCLUDES} -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror)
# Some warnings come only from templates that a program instantiates.
execute_process(COMMAND ${clang} -fsyntax-only ${SOURCE}/examples/split_model.cpp COMMAND_ERROR_IS_FATAL ANY)

# A definition cannot add an ABI tag to its declaration, so this finds one that lacks BERTH_LAZY.
# Otherwise only a header-only program that calls the function would, when it is linked.
file(GLOB_RECURSE definitions ${root}/*.inl)
list(FILTER definitions EXCLUDE REGEX "/(mpi|onednn|dlpack|png)[a-z_]*\\.inl$")
list(TRANSFORM definitions REPLACE ".+" "#include \"\\0\"\n")
file(WRITE definitions.cpp ${definitions})
execute_process(COMMAND ${clang} -fsyntax-only -DBERTH_PREBUILT "-DBERTH_LAZY=[[gnu::abi_tag(\"lazy\")]]"
  definitions.cpp COMMAND_ERROR_IS_FATAL ANY)

execute_process(COMMAND ${CLANG} -dumpversion OUTPUT_VARIABLE version)
if(version VERSION_LESS 19)
  message("skipped: the modules of Clang before 19 do not take libstdc++")
  return()
endif()

# As submodules with local visibility, the headers are parsed once in all, and yet each sees only the
# declarations and macros that it includes. With BERTH_PREBUILT, that is the least it ever sees.
file(GLOB_RECURSE headers ${root}/*.hpp)
list(FILTER headers EXCLUDE REGEX "/(mpi|onednn|dlpack|png)[a-z_]*\\.hpp$")  # these need libraries that may be missing
set(map "module berth {\n")
foreach(header IN LISTS headers)
  string(MAKE_C_IDENTIFIER ${header} name)
  string(APPEND map "  module ${name} { header \"${header}\" export * }\n")
endforeach()
# json.hpp and json_fwd.hpp share headers that are read only once, so those need modules too.
foreach(folder IN LISTS json_folders)
  foreach(name detail/abi_macros json_fwd)
    string(MAKE_C_IDENTIFIER ${name} module)
    if(EXISTS ${folder}/nlohmann/${name}.hpp AND NOT map MATCHES "module ${module} ")
      string(APPEND map "  module ${module} [system] { header \"${folder}/nlohmann/${name}.hpp\" export * }\n")
    endif()
  endforeach()
endforeach()
file(WRITE berth.modulemap "${map}}\n")
execute_process(COMMAND ${clang} -DBERTH_PREBUILT
  -fmodules -fno-implicit-module-maps -fmodule-name=berth -Xclang -fmodules-local-submodule-visibility
  -Xclang -emit-module -x c++ -c berth.modulemap -o berth.pcm COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE berth.pcm)

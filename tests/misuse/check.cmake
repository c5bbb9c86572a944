# Runs COMMAND on FILE, which must fail with the advice that its heading names, or with that for the
# devices that it names, in at most MOST_LINES lines.
cmake_minimum_required(VERSION 3.25)
set(ENV{LC_ALL} C)

execute_process(COMMAND ${COMMAND} ${FILE}
                RESULT_VARIABLE failed OUTPUT_VARIABLE diagnostic ERROR_VARIABLE diagnostic)
message("${diagnostic}")
if(NOT failed)
  message(FATAL_ERROR "the fault compiles")
endif()

# The whole name, as an echo of the source could have its parts.
file(STRINGS ${FILE} advice REGEX "^// advice: ")
string(REPLACE "// advice: " "" advice "${advice}")
file(STRINGS ${FILE} heading REGEX "^// devices: ")
string(REGEX MATCHALL "[cg]pu<[0-9]+>" devices "${heading}")
if(devices)
  list(JOIN devices "," devices)
  set(advice "devices_differ_so_call_transfer<${devices}")
endif()
# Compilers differ in their spaces and namespaces.
string(REGEX REPLACE " |berth::|detail::" "" plain "${diagnostic}")
string(FIND "${plain}" "${advice}" at)
if(NOT advice OR at LESS 0)
  message(FATAL_ERROR "the diagnostic does not have the advice '${advice}'")
endif()

string(REGEX REPLACE "[^\n]" "" newlines "${diagnostic}")
string(LENGTH "${newlines}" lines)
if(MOST_LINES AND lines GREATER MOST_LINES)
  message(FATAL_ERROR "the diagnostic has ${lines} lines, and may have ${MOST_LINES}")
endif()

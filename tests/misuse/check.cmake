# Runs COMMAND on FILE, which must fail with the advice for the devices that its heading names, in at
# most MOST_LINES lines.
cmake_minimum_required(VERSION 3.25)
set(ENV{LC_ALL} C)

execute_process(COMMAND ${COMMAND} ${FILE}
                RESULT_VARIABLE failed OUTPUT_VARIABLE diagnostic ERROR_VARIABLE diagnostic)
message("${diagnostic}")
if(NOT failed)
  message(FATAL_ERROR "the fault compiles")
endif()

# The whole name, as an echo of the source could have its parts.
file(STRINGS ${FILE} heading REGEX "^// devices: ")
string(REGEX MATCHALL "[cg]pu<[0-9]+>" devices "${heading}")
list(JOIN devices ", *(berth::)?" devices)
if(NOT devices OR NOT diagnostic MATCHES "devices_differ_so_call_transfer<(berth::)?${devices}")
  message(FATAL_ERROR "the diagnostic does not name both devices and transfer")
endif()

string(REGEX REPLACE "[^\n]" "" newlines "${diagnostic}")
string(LENGTH "${newlines}" lines)
if(MOST_LINES AND lines GREATER MOST_LINES)
  message(FATAL_ERROR "the diagnostic has ${lines} lines, and may have ${MOST_LINES}")
endif()

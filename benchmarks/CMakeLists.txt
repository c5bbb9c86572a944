# The ledger brings a device of its own, so it links no back end.
add_executable(benchmark_ledger)
set_target_properties(benchmark_ledger PROPERTIES OUTPUT_NAME ledger)
target_link_libraries(benchmark_ledger PRIVATE berth::prebuilt berth_warnings)

berth_add_programs(benchmark_)

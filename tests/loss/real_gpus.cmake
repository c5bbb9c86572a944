# The loss tests that need a large GPU. Each has its own process, so that it can be skipped alone.
berth_add_test(gpu.more_than_2_31_logits berth_tests
  --gpu --no-skip "--test-case=more than 2^31 logits*")
berth_add_test(gpu.row_pass_at_real_shapes berth_tests
  --gpu --no-skip "--test-case=the row pass holds its bounds at real shapes")
berth_add_test(gpu.epilogue_at_real_shapes berth_tests
  --gpu --no-skip "--test-case=the epilogue holds its bounds at real shapes")
# Side by side, each could find the GPU's memory free and then lose it to another.
set_tests_properties(gpu.more_than_2_31_logits gpu.row_pass_at_real_shapes gpu.epilogue_at_real_shapes
  PROPERTIES RUN_SERIAL ON)

#!/bin/sh
# Writes first inputs for the fuzzer into the folder $1: one tiny weight in each format.
set -eu
mkdir -p "$1"
cd "$1"

# checkpoint NAME CONFIG HEADER FLOATS TAIL: the data is FLOATS times 0.747, and then TAIL.
checkpoint() {
  length=$(printf '\\%03o\\%03o' $((${#3} % 256)) $((${#3} / 256)))
  {
    printf '%s\000' "$2"
    # shellcheck disable=SC2059
    printf "$length"'\000\000\000\000\000\000%s' "$3"
    head -c $((4 * $4)) /dev/zero | tr '\000' '?'
    printf '%s' "$5"
  } >"$1"
}
entry() { printf '"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%s,%s]}' "$@"; }
method() { printf '{"quantization_config":{"quant_method":"%s"%s}}' "$1" "${2-}"; }

state='{"quant_type":"nf4","blocksize":64,"dtype":"bfloat16","shape":[8,16]'
nested="$state"',"nested_blocksize":256,"nested_dtype":"float32","nested_offset":0.5}'
state="$state}"
key=m.weight.quant_state.bitsandbytes__nf4
common="$(entry m.weight U8 64,1 0 64),$(entry m.weight.quant_map F32 16 64 128)"

printf '%s' "$nested" >state
printf '%s' "{\"__metadata__\":{\"a\":\"b\"},$(entry a F32 2 0 8),$(entry b I64 '' 8 16)}" >header
checkpoint plain '{"a":1}' "{$(entry m.weight BF16 3,6 0 36),$(entry n F64 1 36 44),$(entry i I32 1 44 48)}" 12 ''
checkpoint nf4 "$(method bitsandbytes)" \
  "{$common,$(entry m.weight.absmax F32 2 128 136),$(entry $key U8 ${#state} 136 $((136 + ${#state})))}" \
  34 "$state"
checkpoint nested "$(method bitsandbytes)" \
  "{$common,$(entry m.weight.nested_quant_map F32 256 128 1152),$(entry m.weight.nested_absmax F32 1 1152 1156),$(
    entry m.weight.absmax U8 2 1156 1158),$(entry $key U8 ${#nested} 1158 $((1158 + ${#nested})))}" \
  289 "ab$nested"
checkpoint int8 "$(method bitsandbytes)" "{$(entry m.weight I8 2,6 0 12),$(entry m.SCB F32 2 12 20)}" 5 ''
checkpoint block "$(method fp8 ',"weight_block_size":[3,4]')" \
  "{$(entry m.weight F8_E4M3 4,5 0 20),$(entry m.weight_scale_inv F32 2,2 20 36)}" 9 ''
checkpoint channel "$(method compressed-tensors ',"format":"float-quantized","config_groups":{"g":{"weights":{"type":"float","strategy":"channel"}}}')" \
  "{$(entry m.weight F8_E4M3 2,6 0 12),$(entry m.weight_scale BF16 2,1 12 16)}" 4 ''

# Packed formats. The bytes 0x3F are no group, so an index is all zeros.
indexed() { checkpoint "$@" && head -c 32 /dev/zero >>"$1"; }
compressed() { method compressed-tensors ",\"format\":\"$1\",\"config_groups\":{\"g\":{\"weights\":{$2}}}"; }
sizes() { printf '\002\0\0\0\0\0\0\0\010\0\0\0\0\0\0\0' >>"$1"; }
groups="$(entry m.qzeros I32 2,1 32 40),$(entry m.scales F16 2,8 40 72)"
checkpoint awq "$(method awq ',"bits":4,"group_size":4,"version":"gemm"')" "{$(entry m.qweight I32 8,1 0 32),$groups}" 18 ''
indexed gptq "$(method gptq ',"bits":4,"group_size":4,"desc_act":true')" \
  "{$(entry m.qweight I32 1,8 0 32),$groups,$(entry m.g_idx I32 8 72 104)}" 18 ''
indexed int4 "$(compressed pack-quantized '"type":"int","num_bits":4,"group_size":4,"symmetric":false,"actorder":"group"')" \
  "{$(entry m.weight_packed I32 2,1 0 8),$(entry m.weight_scale BF16 2,2 8 16),$(entry m.weight_zero_point I32 1,2 16 24),$(
    entry m.weight_g_idx I32 8 24 56),$(entry m.weight_shape I64 2 56 72)}" 6 ''
sizes int4
checkpoint packed8 "$(compressed pack-quantized '"type":"int","num_bits":8,"strategy":"channel"')" \
  "{$(entry m.weight_packed I32 2,2 0 16),$(entry m.weight_scale F16 2,1 16 20),$(entry m.weight_shape I64 2 20 36)}" 5 ''
sizes packed8
fp4="$(entry m.weight_scale F8_E4M3 2,2 32 36)"
checkpoint nvfp4 "$(compressed nvfp4-pack-quantized '"type":"float","num_bits":4,"group_size":16')" \
  "{$(entry m.weight_packed U8 2,16 0 32),$fp4,$(entry m.weight_global_scale F32 1 36 40)}" 10 ''
checkpoint modelopt "$(method modelopt ',"quant_algo":"NVFP4"')" \
  "{$(entry m.weight U8 2,16 0 32),$fp4,$(entry m.weight_scale_2 F32 '' 36 40)}" 10 ''
checkpoint mxfp4 "$(compressed mxfp4-pack-quantized '"type":"float","num_bits":4,"group_size":32')" \
  "{$(entry m.weight_packed U8 2,32 0 64),$(entry m.weight_scale U8 2,2 64 68)}" 17 ''
checkpoint stack "$(method mxfp4)" "{$(entry e_blocks U8 2,2,1,16 0 64),$(entry e_scales U8 2,2,1 64 68)}" 17 ''

# What examples/run, tests/run and .ci/run share. Nothing here writes to standard output.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
builds=$(realpath -m "${BERTH_BUILDS:-$root/build}")
# nproc obeys OMP_NUM_THREADS, which launchers set to 1.
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(env -u OMP_NUM_THREADS nproc)}

say() { echo "berth: $*" >&2; }
has() { command -v "$1" >/dev/null; }

has_header() {
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" | "${CXX:-g++}" -E -x c++ - &>/dev/null
}

# Whether the machine has what a Debian package provides, from that package or from elsewhere.
is_present() {
  case $1 in
    g++) has "${CXX:-g++}" ;;
    ninja-build) has ninja ;;
    libboost-dev) has_header boost/hana.hpp ;;
    nlohmann-json3-dev) has_header nlohmann/json.hpp ;;
    libxxhash-dev) has_header xxhash.h ;;
    libcli11-dev) has_header CLI/CLI.hpp ;;
    libtomlplusplus-dev) has_header toml++/toml.h ;;
    libdlpack-dev) has_header dlpack/dlpack.h ;;
    libdnnl-dev) [[ -n ${DNNLROOT:-} ]] || has_header oneapi/dnnl/dnnl.hpp ;;
    libpng-dev) has_header png.h ;;
    doctest-dev) has_header doctest/doctest.h ;;
    libopenblas-dev) [[ $("${CXX:-g++}" -print-file-name=libopenblas.so 2>/dev/null) == /* ]] ;;
    libclang-rt-19-dev) compgen -G "$(clang-19 -print-resource-dir 2>/dev/null)/lib/*/libclang_rt.tsan*" >/dev/null ;;
    libopenmpi-dev) has mpicxx ;;
    openmpi-bin) has mpirun ;;
    iproute2) PATH=$PATH:/usr/sbin:/sbin has ip ;;
    python3-dev) python3 -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")' &>/dev/null ;;
    python3-venv) python3 -c 'import ensurepip' &>/dev/null ;;
    *) has "$1" ;;
  esac
}

install_missing() {
  [[ -z ${BERTH_NO_INSTALL:-} ]] || return 0
  local package missing=() as_root=()
  for package; do is_present "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  if ! has apt-get || ! has "${as_root[0]:-apt-get}"; then
    say "please install these, here under their Debian names: ${missing[*]}"
    say "if CMake can find them already, set BERTH_NO_INSTALL=1"
    exit 1
  fi
  say "installing with apt-get: ${missing[*]}"
  # One unreachable source fails the update, and need not fail the installation.
  "${as_root[@]}" apt-get update -qq >&2 </dev/null || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >&2 </dev/null
}

# python_environment NAME PIP_ARGUMENTS...: creates or updates the virtual environment $builds/NAME.
python_environment() {
  local folder=$builds/$1
  shift
  if ! "$folder/bin/python" -m pip --version &>/dev/null; then
    install_missing python3-venv
    say "installing into $folder with pip: $*"
    python3 -m venv --clear "$folder" >&2
  fi
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
}

# Installs what every build needs, and the packages given.
install_build_tools() {
  install_missing g++ cmake ninja-build libboost-dev nlohmann-json3-dev libopenblas-dev libxxhash-dev "$@"
  (install_missing libdnnl-dev) || say "there is no oneDNN, so bf16 is slower on CPUs"
  (install_missing libpng-dev) || say "there is no png.h, so images cannot be read"
  # Ubuntu 22.04's CMake is too old.
  if ! cmake --version | awk 'NR == 1 { split($3, v, "."); exit v[1] * 100 + v[2] < 325 }'; then
    python_environment cmake 'cmake>=3.25'
    PATH=$builds/cmake/bin:$PATH
  fi
}

# cuDNN's front end. Only its headers are used, so any Python's wheel will do. It is optional.
install_cudnn_frontend() (
  [[ -z ${BERTH_NO_INSTALL:-} ]] &&
    python_environment cudnn nvidia-cudnn-frontend==1.18.0 --no-deps --retries 1 \
      --only-binary :all: --python-version 3.12 --target "$builds/cudnn/frontend"
)

# cuobjdump and nvdisasm, by which a test reads the kernels' machine code. Small toolkits lack them.
install_disassembler() (
  local tools
  tools=$(dirname "$(realpath "$(nvcc_path)")")
  [[ ! -x $tools/cuobjdump || ! -x $tools/nvdisasm ]] || return 0
  compgen -G "$builds/disassembler/lib/*/site-packages/nvidia/*/bin/nvdisasm" >/dev/null && return
  [[ -z ${BERTH_NO_INSTALL:-} ]] &&
    python_environment disassembler nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm --retries 1
)

# configure_offline PRESET CMAKE_ARGUMENTS...
configure_offline() {
  local folder=$builds/$1
  local command=(cmake -S "$root" -B "$folder" --preset "$@")
  mkdir -p "$folder"
  # The second try is for a cache that has gone stale, as it does when the checkout moves.
  "${command[@]}" &>"$folder/configure.log" ||
    "${command[@]}" --fresh &>"$folder/configure.log" ||
    { cat "$folder/configure.log" >&2 && return 1; }
}

# The same, but it installs cuDNN's front end if only that is missing for fused attention.
configure() {
  configure_offline "$@" || return
  grep -q "cuDNN's front end was not found" "$builds/$1/configure.log" || return 0
  local failed=$builds/cudnn-not-installed # so that a machine without a network tries only once
  [[ ! -e $failed ]] || return 0
  if [[ -d $builds/cudnn/frontend/include ]] || install_cudnn_frontend; then
    CUDNN_FRONTEND_PATH=$builds/cudnn/frontend configure_offline "$@"
  else
    say "cuDNN's front end is not installed, so attention on GPUs takes a slower path"
    [[ -n ${BERTH_NO_INSTALL:-} ]] || { touch "$failed" && say "delete $failed to try again"; }
  fi
}

# The nvcc that CMake will take.
nvcc_path() { command -v "${CUDACXX:-nvcc}" || command -v /usr/local/cuda/bin/nvcc; }
has_nvcc() { nvcc_path >/dev/null; }

# architecture_for MAJOR MINOR: this nvcc's best target for that compute capability.
architecture_for() {
  local major=$1 minor=$2 known number
  if ((major * 10 + minor < 75)); then
    say "a GPU of compute capability $major.$minor is left out, as berth needs 7.5 or later"
    return
  fi
  # The loss's fastest kernel uses wgmma, which only sm_90a has.
  [[ $major.$minor != 9.0 ]] || { echo 90a-real && return; }
  known=$("$(nvcc_path)" --list-gpu-code 2>/dev/null) || { echo "$major$minor-real" && return; }
  # Machine code also runs on the later GPUs of its generation.
  for number in "$major$minor" "${major}0"; do
    if grep -qx "sm_$number" <<<"$known"; then echo "$number-real" && return; fi
  done
  for ((number = major * 10; number > 80; number -= 10)); do
    if grep -qx "sm_$number" <<<"$known"; then break; fi
  done
  say "this nvcc is too old for a GPU of compute capability $major.$minor, so the driver compiles" \
    "sm_$number's PTX when a program first starts; a newer CUDA toolkit gives native code"
  echo "$number-virtual"
}

# Those of berth's CUDA architectures that this machine's GPUs need, as a CMake list.
gpu_architectures() {
  [[ ${CUDA_VISIBLE_DEVICES-all} != "" ]] || return 0
  local major minor
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
    sed -nE 's/^([0-9]+)\.([0-9]+).*/\1 \2/p' | sort -u |
    while read -r major minor; do architecture_for "$major" "$minor"; done | sort -uV | paste -sd ';'
}

wanted_architectures() { echo "${BERTH_CUDA_ARCHITECTURES:-$(gpu_architectures)}"; }

# build_examples TARGET CMAKE_ARGUMENTS...: into $builds/examples, with CUDA code only for the GPUs that are here.
build_examples() {
  local folder=$builds/examples flags=(-DBERTH_CUDA=OFF) parts="for CPUs, as no GPU was found"
  local architectures
  architectures=$(wanted_architectures)
  if [[ -n $architectures ]] && has_nvcc; then
    flags=(-DBERTH_CUDA=ON "-DBERTH_CUDA_ARCHITECTURES=$architectures")
    parts="for CPUs and GPUs ($architectures)"
  elif [[ -n $architectures ]]; then
    say "nvcc was not found, so the GPU cannot be used; install the CUDA toolkit for that"
    parts="for CPUs"
  fi
  mkdir -p "$folder"
  {
    flock 9 # a launcher starts all its ranks at once
    install_build_tools libcli11-dev libtomlplusplus-dev
    # Only a machine with Open MPI's launcher can start ranks over MPI.
    if has ompi_info; then install_missing libopenmpi-dev; fi
    [[ -x $folder/examples/finetune ]] || say "building in $folder, $parts"
    configure examples "${flags[@]}" "${@:2}"
    cmake --build "$folder" --parallel "$jobs" --target "$1" &>"$folder/build.log" ||
      { cat "$folder/build.log" >&2 && return 1; }
  } 9>"$folder/lock"
}

# Chooses the GPUs to compile for: TORCH_CUDA_ARCH_LIST, else this machine's, else sm80 and sm90.
# Sets SASS_TARGETS (such as 80;90) and PTX_TARGET (80, or 0 for none).

set(requested "$ENV{TORCH_CUDA_ARCH_LIST}")
if(requested MATCHES "^(|native|Auto)$")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE requested RESULT_VARIABLE failed ERROR_QUIET)
  if(failed OR NOT requested MATCHES "^[0-9]")
    set(requested "8.0 9.0+PTX")
  endif()
endif()

# These are the names that torch takes. One that another begins with must follow it.
set(names
    "All=Common 8.7" "Common=Ampere Ada Hopper Blackwell" "Kepler+Tesla=3.7" "Kepler=3.5"
    "Maxwell+Tegra=5.3" "Maxwell=5.0" "Pascal=6.0" "Volta+Tegra=7.2" "Volta=7.0" "Turing=7.5"
    "Ampere+Tegra=8.7" "Ampere=8.0 8.6+PTX" "Ada=8.9+PTX" "Hopper=9.0+PTX" "Blackwell+Tegra=11.0"
    "Blackwell=10.0 12.0+PTX")
foreach(meaning IN LISTS names)
  string(REPLACE "=" ";" meaning "${meaning}")
  string(REPLACE ${meaning} requested "${requested}")
endforeach()
string(REGEX MATCHALL "[^ ;,\r\n]+" requested "${requested}")

set(SASS_TARGETS "")
set(PTX_TARGET 0)
foreach(entry IN LISTS requested)
  if(NOT entry MATCHES "^([0-9]+)\\.([0-9])[af]?((\\+PTX)*)$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST holds '${entry}'; write entries as 8.6 or 9.0+PTX")
  elseif(CMAKE_MATCH_1 LESS 8)
    message(WARNING "Skipping compute capability ${entry}: cute_attn needs 8.0 or later")
    continue()
  endif()
  list(APPEND SASS_TARGETS ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  if(CMAKE_MATCH_3)
    set(PTX_TARGET 80) # The portable kernels use nothing newer.
  endif()
endforeach()
if(NOT SASS_TARGETS)
  message(FATAL_ERROR "cute_attn needs compute capability 8.0 or later, but got '${requested}'")
endif()
list(REMOVE_DUPLICATES SASS_TARGETS)
list(SORT SASS_TARGETS COMPARE NATURAL)
message(STATUS "cute_attn targets: SASS ${SASS_TARGETS}, PTX ${PTX_TARGET}")
